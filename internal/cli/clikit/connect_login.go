package clikit

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/util/safetext"
	"github.com/muster/muster/internal/util/textfile"
)

// loginFlags say which user a command is. No flag takes a secret, since anyone
// on the host can read a command line, and no error quotes one.
type loginFlags struct {
	user, PasswordFile string
	// Login caches the credentials, so that a password is asked for once.
	Login *client.Config
	// neverAsk prevents a password prompt during shell completion.
	neverAsk bool
}

func (f *loginFlags) addLogin(flags *pflag.FlagSet) {
	flags.StringVar(&f.user, "user", "",
		"log in under this `name` (default $MUSTER_USER, else authenticate with $MUSTER_TOKEN or --cert)")
	flags.StringVar(&f.PasswordFile, "password-file", "",
		"the `file` with the user's password (default $MUSTER_PASSWORD_FILE, else $MUSTER_PASSWORD, else ask)")
}

// logIn fills in config's user, password and token.
func (f *loginFlags) logIn(config *client.Config) (err error) {
	if f.Login == nil {
		if f.Login, err = f.resolveLogin(); err != nil {
			return err
		}
	}
	config.User, config.Token = f.Login.User, f.Login.Token
	config.Password, config.PasswordFile = f.Login.Password, f.Login.PasswordFile
	return nil
}

func (f *loginFlags) resolveLogin() (_ *client.Config, err error) {
	login := &client.Config{User: cmp.Or(f.user, variable("MUSTER_USER"))}
	file := cmp.Or(f.PasswordFile, variable("MUSTER_PASSWORD_FILE"))
	password := strings.TrimRight(os.Getenv("MUSTER_PASSWORD"), "\r\n")
	switch {
	case strings.Contains(f.user, ":"):
		return nil, errors.New("anyone on this host can read a command line: give only the name in --user, and the " +
			"password in --password-file or MUSTER_PASSWORD")
	case login.User == "" && f.PasswordFile != "":
		return nil, errors.New("--password-file needs --user or MUSTER_USER")
	case login.User == "":
		login.Token = variable("MUSTER_TOKEN")
	case file != "":
		login.PasswordFile, err = filepath.Abs(file) // a child may change its directory
	case password != "":
		login.Password = password
	case !f.neverAsk && term.IsTerminal(int(os.Stdin.Fd())):
		login.Password, err = AskPassword(os.Stdin, os.Stderr, "Password for "+safetext.Cell(login.User))
	default:
		err = errors.New("the user needs a password, in --password-file, MUSTER_PASSWORD_FILE or MUSTER_PASSWORD")
	}
	if err != nil {
		return nil, err
	}
	return login, nil
}

// loginEnv returns the variables that make a child the same user.
func (f *loginFlags) loginEnv() []string {
	var login client.Config
	switch err := f.logIn(&login); {
	case err != nil, login.User == "": // connecting reports the error
		return nil
	case login.PasswordFile != "":
		return []string{"MUSTER_USER=" + login.User, "MUSTER_PASSWORD_FILE=" + login.PasswordFile}
	}
	return []string{"MUSTER_USER=" + login.User, "MUSTER_PASSWORD=" + login.Password}
}

func AskPassword(terminal *os.File, prompts io.Writer, prompt string) (string, error) {
	_, _ = fmt.Fprint(prompts, prompt, ": ")
	password, err := term.ReadPassword(int(terminal.Fd()))
	_, _ = fmt.Fprintln(prompts)
	return string(password), err
}

// ReadPassword returns a file's text without its final line ending.
func ReadPassword(path string) (string, error) {
	text, err := textfile.Read(path, textfile.MiB)
	return strings.TrimRight(string(text), "\r\n"), err
}
