package certs

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/hashicorp/go-hclog"
)

// minSecretBytes rules out secrets that an eavesdropper could guess from a handshake.
const minSecretBytes = 32

// Secrets holds the lines of a file. There is always at least one.
type Secrets = Reloading[[][]byte]

// LoadSecrets returns nil if no file is named.
func LoadSecrets(logger hclog.Logger, file string) (*Secrets, error) {
	if file == "" {
		return nil, nil
	}
	return Load(logger, func(contents ...[]byte) (secrets [][]byte, _ error) {
		for i, line := range bytes.Split(contents[0], []byte("\n")) {
			if line = bytes.TrimSpace(line); len(line) >= minSecretBytes {
				secrets = append(secrets, line)
			} else if len(line) > 0 {
				return nil, fmt.Errorf(
					"the secret on line %d has fewer than %d characters; make one with 'openssl rand -hex 32'",
					i+1, minSecretBytes)
			}
		}
		if secrets == nil {
			return nil, errors.New("there is no secret in it")
		}
		return secrets, nil
	}, file)
}
