package client

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/textfile"
)

// checkLogin quotes nothing, since any of it may be a secret.
func (c Config) checkLogin() error {
	switch hasPassword := c.Password != "" || c.PasswordFile != ""; {
	case c.User != "" && c.Token != "":
		return errors.New("give a user or a token, not both")
	case c.Password != "" && c.PasswordFile != "":
		return errors.New("give a password or a password file, not both")
	case (c.User != "") != hasPassword:
		return errors.New("a user and a password must be given together")
	case !utf8.ValidString(c.User) || !utf8.ValidString(c.Token):
		return errors.New("the user's name or the token is not UTF-8")
	case !hasPassword:
		return nil
	}
	_, err := c.password()
	return err
}

func (c Config) password() (string, error) {
	password := c.Password
	if c.PasswordFile != "" {
		text, err := textfile.Read(c.PasswordFile, textfile.MiB)
		if err != nil {
			return "", fmt.Errorf("cannot read the password: %w", err)
		}
		password = strings.TrimRight(string(text), "\r\n")
	}
	if password == "" || !utf8.ValidString(password) {
		return "", errors.New("the password is empty, or is not UTF-8")
	}
	return password, nil
}

// WithToken returns a view that authenticates with a token from Login, and not as c's own user.
func (c *Client) WithToken(token string) *Client {
	view := *c
	view.token = token
	return &view
}

// Confined returns a view that is safe for serving callers who have no credential.
// Whatever its user may do, it can use only the keys below its prefix, the
// leases that it granted itself, and the jobs of the user's own teams.
func (c *Client) Confined() *Client {
	view := *c
	view.confined = true
	return &view
}

// identity returns the credential to send: the request's own if it has one, and otherwise the view's.
func (c *Client) identity(given string) (credential string, confined bool) {
	if given != "" {
		return given, false
	}
	return c.token, c.confined
}

// withIdentity puts the view's identity in the metadata of a gRPC call.
func (c *Client) withIdentity(ctx context.Context) context.Context {
	if c.token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, auth.Header, c.token)
	}
	if c.confined {
		ctx = metadata.AppendToOutgoingContext(ctx, auth.ConfinedHeader, "true")
	}
	return ctx
}

// Login returns a token, which every member accepts until it expires, or the user's
// password changes. A client that has a Config.User needs none.
func (c *Client) Login(ctx context.Context, user, password string) (token string, err error) {
	response, err := c.Do(ctx, auth.Login(user, password))
	return response.GetAuth().GetToken(), err
}
