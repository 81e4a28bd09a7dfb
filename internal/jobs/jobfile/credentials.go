package jobfile

import (
	"bytes"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/muster/muster/internal/util/textfile"
	"github.com/muster/muster/internal/util/yamlcheck"
)

// credentialKey is for a document that is not safe to read key by key.
var credentialKey = regexp.MustCompile(`access_key|secret_key|connection_string|credential|sig=`)

// HasCredentials reports whether a file has a checkpoint_storage block with a
// credential in it. The file need not be a valid job file.
func HasCredentials(content []byte) bool {
	text, err := textfile.Decode(content)
	if err != nil || !bytes.Contains(text, []byte(storageKey)) {
		return false
	}
	root, err := parseDocument(text)
	if err != nil || root.Kind != yaml.MappingNode {
		return false
	}
	if yamlcheck.Check(root, maxNodes) != nil {
		return credentialKey.Match(text)
	}
	top := value{report: &report{}, node: root}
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
