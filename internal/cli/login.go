package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/auth"
)

// loginFlags say which user a command is. No flag takes a secret, since anyone
// on the host can read a command line, and no error quotes one.
type loginFlags struct {
	user, passwordFile string
	// login is what was settled, so that a password is asked for once.
	login *client.Config
}

func (f *loginFlags) addLogin(flags *pflag.FlagSet) {
	flags.StringVar(&f.user, "user", "", "log in under this `name` (default $MUSTER_USER, else act by $MUSTER_TOKEN or --cert)")
	flags.StringVar(&f.passwordFile, "password-file", "", "the `file` with the user's password (default $MUSTER_PASSWORD_FILE, else $MUSTER_PASSWORD, else ask)")
}

// logIn fills in config's user, password and token.
func (f *loginFlags) logIn(config *client.Config) (err error) {
	if f.login == nil {
		if f.login, err = f.settleLogin(); err != nil {
			return err
		}
	}
	config.User, config.Password, config.PasswordFile, config.Token = f.login.User, f.login.Password, f.login.PasswordFile, f.login.Token
	return nil
}

func (f *loginFlags) settleLogin() (_ *client.Config, err error) {
	login := &client.Config{User: cmp.Or(f.user, variable("MUSTER_USER"))}
	file, password := cmp.Or(f.passwordFile, variable("MUSTER_PASSWORD_FILE")), strings.TrimRight(os.Getenv("MUSTER_PASSWORD"), "\r\n")
	switch {
	case strings.Contains(f.user, ":"):
		return nil, errors.New("anyone on this host can read a command line: give only the name in --user, and the password in --password-file or MUSTER_PASSWORD")
	case login.User == "" && f.passwordFile != "":
		return nil, errors.New("--password-file needs --user or MUSTER_USER")
	case login.User == "":
		login.Token = variable("MUSTER_TOKEN")
	case file != "":
		login.PasswordFile, err = filepath.Abs(file) // a child may change its directory
	case password != "":
		login.Password = password
	case term.IsTerminal(int(os.Stdin.Fd())):
		login.Password, err = askPassword(os.Stdin, os.Stderr, "Password for "+printable(login.User))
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

func askPassword(terminal *os.File, prompts io.Writer, prompt string) (string, error) {
	_, _ = fmt.Fprint(prompts, prompt, ": ")
	password, err := term.ReadPassword(int(terminal.Fd()))
	_, _ = fmt.Fprintln(prompts)
	return string(password), err
}

// newPasswordFlags say what a user's password is to be.
type newPasswordFlags struct {
	file     string
	none     bool
	password string
}

// addNewPasswordFlags has the password read before the command's timeout starts.
func addNewPasswordFlags(cmd *cobra.Command) *newPasswordFlags {
	f := &newPasswordFlags{}
	cmd.Flags().StringVar(&f.file, "new-password-file", "", "the `file` with the new password (default: ask, or read stdin if it is no terminal)")
	cmd.Flags().BoolVar(&f.none, "no-password", false, "know the user by a client certificate alone")
	cmd.MarkFlagsMutuallyExclusive("new-password-file", "no-password")
	cmd.PreRunE = func(cmd *cobra.Command, args []string) (err error) {
		if strings.Contains(args[0], ":") {
			return usageErrorf(cmd, "anyone on this host can read a command line: give only the name, and the password in --new-password-file or on stdin")
		}
		if f.none {
			return nil
		}
		if f.password, err = f.read(cmd, args[0]); err == nil && f.password == "" {
			return usageErrorf(cmd, "the new password is empty; for a user without one, give --no-password")
		}
		return err
	}
	return f
}

func (f *newPasswordFlags) read(cmd *cobra.Command, user string) (string, error) {
	if f.file != "" {
		text, err := readText(f.file)
		return strings.TrimRight(text, "\r\n"), err
	}
	terminal, ok := cmd.InOrStdin().(*os.File)
	if !ok || !term.IsTerminal(int(terminal.Fd())) {
		text, err := io.ReadAll(io.LimitReader(cmd.InOrStdin(), 2*auth.MaxPasswordBytes))
		return strings.TrimRight(strings.TrimPrefix(string(text), "\ufeff"), "\r\n"), err
	}
	first, err := askPassword(terminal, cmd.ErrOrStderr(), "New password for "+printable(user))
	if err != nil {
		return "", err
	}
	second, err := askPassword(terminal, cmd.ErrOrStderr(), "Once more")
	if err == nil && second != first {
		err = errors.New("the two passwords differ")
	}
	return first, err
}

// seconds is the value of --auth-token-ttl.
type seconds time.Duration

func (s *seconds) Type() string   { return "seconds" }
func (s *seconds) String() string { return strconv.FormatInt(int64(time.Duration(*s)/time.Second), 10) }

func (s *seconds) Set(text string) error {
	count, err := strconv.ParseUint(text, 10, 32)
	if err != nil || count < 2 { // a token expires at the start of a second
		return errors.New("give a whole number of seconds, from 2 up")
	}
	*s = seconds(time.Duration(count) * time.Second)
	return nil
}
