package clikit

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode/utf8"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/util/safetext"
)

func IsTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && isatty.IsTerminal(file.Fd())
}

// PrintLine writes one line of results. Users' text must have been through safetext.
func PrintLine(cmd *cobra.Command, format string, args ...any) error {
	_, err := fmt.Fprintf(cmd.OutOrStdout(), format+"\n", args...)
	return err
}

// PrintJSON writes one result as one line of JSON.
func PrintJSON(cmd *cobra.Command, result any) error {
	encoder := json.NewEncoder(safetext.JSON(cmd.OutOrStdout()))
	encoder.SetEscapeHTML(false)
	return encoder.Encode(result)
}

// PrintTable writes rows in aligned columns, with each cell made safe.
func PrintTable(cmd *cobra.Command, rows [][]string) error {
	table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = safetext.Cell(cell)
		}
		if _, err := fmt.Fprintln(table, strings.Join(cells, "\t")); err != nil {
			return err
		}
	}
	return table.Flush()
}

// WithTables returns the facts that have a value, and then the tables that have more than a heading.
func WithTables(facts [][]string, tables ...[][]string) [][]string {
	rows := slices.DeleteFunc(facts, func(fact []string) bool { return fact[1] == "" })
	for _, table := range tables {
		if len(table) > 1 {
			rows = append(append(rows, nil), table...)
		}
	}
	return rows
}

// RawJSON is a message in the JSON of the native API, with its schema's field names.
type RawJSON struct{ proto.Message }

func (m RawJSON) MarshalJSON() ([]byte, error) {
	return protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}.Marshal(m.Message)
}

func TextOrBytes(data []byte) (*string, []byte) {
	if utf8.Valid(data) {
		return new(string(data)), nil
	}
	return nil, data
}

// Notef tells the user something on stderr, in the command's name.
func Notef(cmd *cobra.Command, format string, args ...any) {
	message := strings.TrimSpace(fmt.Sprintf(format, args...))
	cmd.PrintErrf("%s: %s\n", cmd.CommandPath(), safetext.Lines(message))
}

// KeyJSON is a key as --json shows it. JSON strings cannot hold arbitrary bytes,
// so a key or value that is not UTF-8 moves to a field of its own.
type KeyJSON struct {
	Key            *string        `json:"key,omitempty"`
	KeyBase64      []byte         `json:"key_base64,omitempty"`
	Value          *string        `json:"value,omitempty"`
	ValueBase64    []byte         `json:"value_base64,omitempty"`
	CreateRevision int64          `json:"create_revision,omitempty"`
	ModRevision    int64          `json:"mod_revision,omitempty"`
	Version        int64          `json:"version,omitempty"`
	Lease          client.LeaseID `json:"lease,omitempty,string"`
}

func KeyJSONOf(kv client.KeyValue, withValue bool) KeyJSON {
	shown := KeyJSON{
		CreateRevision: kv.CreateRevision, ModRevision: kv.ModRevision, Version: kv.Version, Lease: kv.Lease,
	}
	shown.Key, shown.KeyBase64 = TextOrBytes([]byte(kv.Key))
	if withValue && kv.Exists() {
		shown.Value, shown.ValueBase64 = TextOrBytes(kv.Value)
	}
	return shown
}

// PrintNumber writes a bare number, or with --json an object with that one field.
func (f *ClientFlags) PrintNumber(cmd *cobra.Command, field string, n int64) error {
	if f.JSON {
		return PrintJSON(cmd, map[string]int64{field: n})
	}
	return PrintLine(cmd, "%d", n)
}

// PrintList writes rows as a table, or with asJSON each item as a line of JSON.
// If there are no items and ifEmpty is set, it notes that instead.
func PrintList[T any](cmd *cobra.Command, asJSON bool, items []T, rows [][]string, ifEmpty string) error {
	if len(items) == 0 && ifEmpty != "" {
		Notef(cmd, "%s", ifEmpty)
		return nil
	}
	if !asJSON {
		return PrintTable(cmd, rows)
	}
	for _, item := range items {
		if err := PrintJSON(cmd, item); err != nil {
			return err
		}
	}
	return nil
}
