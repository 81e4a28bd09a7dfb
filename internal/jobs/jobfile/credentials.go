package jobfile

import (
	"bytes"
	"strings"

	"github.com/muster/muster/internal/util/textfile"
)

// HasCredentials reports whether a file has a checkpoint_storage block with a
// credential in it. The file need not be a valid job file.
func HasCredentials(content []byte) bool {
	if text, err := textfile.Decode(content); err != nil || !bytes.Contains(text, []byte(storageKey)) {
		return false
	}
	top, _, err := readDocument("", bytes.NewReader(content))
	if err != nil {
		return false
	}
	block, ok := top.find(storageKey)
	if !ok {
		return false
	}
	for _, key := range []string{"access_key", "secret_key", "connection_string", "credential"} {
		if v, ok := block.find(key); ok && strings.TrimSpace(v.text()) != "" {
			return true
		}
	}
	account, ok := block.find("account_url")
	return ok && strings.Contains(account.text(), "?")
}
