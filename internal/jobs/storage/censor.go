package storage

import (
	"cmp"
	"errors"
	"maps"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
)

const (
	hidden        = "[hidden]"
	maxErrorBytes = 600
)

var (
	secretVariable = regexp.MustCompile(
		`^(?:AWS|AZURE|GOOGLE)_\w*(?:KEY|KEY_ID|SECRET|TOKEN|PASSWORD|CONNECTION_?STRING)=(.+)`)
	// secretPart finds the secret within a connection string or a signed URL.
	secretPart = regexp.MustCompile(`(?i)\b(AccountKey|sig|Signature|Credential|Security-Token|delegation)=([^;&\s"]+)`)
)

// censor takes credentials out of errors. Servers repeat them, and SDKs quote signed URLs.
type censor struct{ secrets []string }

func newCensor(cfg Config) censor {
	whole := slices.Collect(maps.Values(cfg.Secrets))
	for _, setting := range os.Environ() {
		if match := secretVariable.FindStringSubmatch(setting); match != nil {
			whole = append(whole, match[1])
		}
	}
	var c censor
	for _, secret := range whole {
		c.add(secret)
		for _, part := range secretPart.FindAllStringSubmatch(secret, -1) {
			c.add(part[2])
		}
	}
	slices.SortFunc(c.secrets, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	return c
}

func (c *censor) add(secret string) {
	unescaped, _ := url.PathUnescape(secret)
	for _, form := range []string{secret, url.QueryEscape(secret), unescaped} {
		if form != "" {
			c.secrets = append(c.secrets, form)
		}
	}
}

// clean returns a new error, so that the old text cannot be unwrapped.
func (c censor) clean(err error) error {
	if err == nil {
		return nil
	}
	var pairs []string
	for _, secret := range c.secrets {
		pairs = append(pairs, secret, hidden)
	}
	text := secretPart.ReplaceAllString(strings.NewReplacer(pairs...).Replace(err.Error()), "$1="+hidden)
	if text = strings.Join(strings.Fields(text), " "); len(text) > maxErrorBytes {
		text = text[:maxErrorBytes/2] + " ... " + text[len(text)-maxErrorBytes/2:] // the cause comes last
	}
	return errors.New(strings.ToValidUTF8(text, "?"))
}
