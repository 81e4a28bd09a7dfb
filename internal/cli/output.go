package cli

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

	"github.com/muster/muster/internal/util/safetext"
)

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && isatty.IsTerminal(file.Fd())
}

// printLine writes one line of results. Users' text must have been through safetext.
func printLine(cmd *cobra.Command, format string, args ...any) error {
	_, err := fmt.Fprintf(cmd.OutOrStdout(), format+"\n", args...)
	return err
}

// printJSON writes one result as one line of JSON.
func printJSON(cmd *cobra.Command, result any) error {
	encoder := json.NewEncoder(safetext.JSON(cmd.OutOrStdout()))
	encoder.SetEscapeHTML(false)
	return encoder.Encode(result)
}

// printTable writes rows in aligned columns, with each cell made safe.
func printTable(cmd *cobra.Command, rows [][]string) error {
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

// printEachJSON writes a list, as a line of JSON for each item.
func printEachJSON[T any](cmd *cobra.Command, items []T) error {
	for _, item := range items {
		if err := printJSON(cmd, item); err != nil {
			return err
		}
	}
	return nil
}

// withTables returns the facts that have a value, and then the tables that have more than a heading.
func withTables(facts [][]string, tables ...[][]string) [][]string {
	rows := slices.DeleteFunc(facts, func(fact []string) bool { return fact[1] == "" })
	for _, table := range tables {
		if len(table) > 1 {
			rows = append(append(rows, nil), table...)
		}
	}
	return rows
}

// rawJSON is a message in the JSON of the native API, with its schema's field names.
type rawJSON struct{ proto.Message }

func (m rawJSON) MarshalJSON() ([]byte, error) {
	return protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}.Marshal(m.Message)
}

func textOrBytes(data []byte) (*string, []byte) {
	if utf8.Valid(data) {
		return new(string(data)), nil
	}
	return nil, data
}
