package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/util/safetext"
)

// keyJSON is a key as --json shows it. JSON strings cannot hold arbitrary bytes,
// so a key or value that is not UTF-8 moves to a field of its own.
type keyJSON struct {
	Key            *string        `json:"key,omitempty"`
	KeyBase64      []byte         `json:"key_base64,omitempty"`
	Value          *string        `json:"value,omitempty"`
	ValueBase64    []byte         `json:"value_base64,omitempty"`
	CreateRevision int64          `json:"create_revision,omitempty"`
	ModRevision    int64          `json:"mod_revision,omitempty"`
	Version        int64          `json:"version,omitempty"`
	Lease          client.LeaseID `json:"lease,omitempty,string"`
}

func keyJSONOf(kv client.KeyValue, withValue bool) keyJSON {
	shown := keyJSON{CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Version: kv.Version, Lease: kv.Lease}
	shown.Key, shown.KeyBase64 = textOrBytes([]byte(kv.Key))
	if withValue && kv.Exists() {
		shown.Value, shown.ValueBase64 = textOrBytes(kv.Value)
	}
	return shown
}

// printValue writes a bare value: exactly to a file or pipe, and defused to a terminal.
func printValue(cmd *cobra.Command, value []byte, ending string) error {
	text := string(value)
	if isTerminal(cmd.OutOrStdout()) {
		text = safetext.Lines(text)
	}
	_, err := io.WriteString(cmd.OutOrStdout(), text+ending)
	return err
}

// printNumber writes a bare number, or with --json an object with that one field.
func (f *clientFlags) printNumber(cmd *cobra.Command, field string, n int64) error {
	if f.json {
		return printJSON(cmd, map[string]int64{field: n})
	}
	return printLine(cmd, "%d", n)
}
