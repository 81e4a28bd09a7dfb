package clikit

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf8"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/util/lists"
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

// AddJSONFlag adds --json, which the functions that print results obey.
func AddJSONFlag(cmd *cobra.Command) {
	cmd.Flags().Bool("json", false, "print each result as a line of JSON")
}

func WantsJSON(cmd *cobra.Command) bool {
	wanted, _ := cmd.Flags().GetBool("json") // a command without the flag prints text
	return wanted
}

// PrintResult is PrintLine, or with --json PrintJSON of result.
func PrintResult(cmd *cobra.Command, result any, format string, args ...any) error {
	if WantsJSON(cmd) {
		return PrintJSON(cmd, result)
	}
	return PrintLine(cmd, format, args...)
}

// PrintDetails is PrintTable, or with --json PrintJSON of result.
func PrintDetails(cmd *cobra.Command, result any, rows [][]string) error {
	if WantsJSON(cmd) {
		return PrintJSON(cmd, result)
	}
	return PrintTable(cmd, rows)
}

// PrintTable writes rows in aligned columns, with each cell made safe.
func PrintTable(cmd *cobra.Command, rows [][]string) error {
	table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
	for _, row := range rows {
		if _, err := fmt.Fprintln(table, strings.Join(lists.Map(row, safetext.Cell), "\t")); err != nil {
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

// Notifier is Notef for the packages that take a function.
func Notifier(cmd *cobra.Command) func(message string) {
	return func(message string) { Notef(cmd, "%s", message) }
}

// ProgressNotes returns a Notef that prints each new format, and repeats one at most once a second.
func ProgressNotes(cmd *cobra.Command) func(format string, args ...any) {
	var last string
	var lastAt time.Time
	return func(format string, args ...any) {
		if format != last || time.Since(lastAt) >= time.Second {
			last, lastAt = format, time.Now()
			Notef(cmd, format, args...)
		}
	}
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
func PrintNumber(cmd *cobra.Command, field string, n int64) error {
	return PrintResult(cmd, map[string]int64{field: n}, "%d", n)
}

// PrintList writes rows as a table, or with --json each item as a line of JSON.
// If there are no items and ifEmpty is set, it notes that instead.
func PrintList[T any](cmd *cobra.Command, items []T, rows [][]string, ifEmpty string) error {
	if len(items) == 0 && ifEmpty != "" {
		Notef(cmd, "%s", ifEmpty)
		return nil
	}
	if !WantsJSON(cmd) {
		return PrintTable(cmd, rows)
	}
	for _, item := range items {
		if err := PrintJSON(cmd, item); err != nil {
			return err
		}
	}
	return nil
}
