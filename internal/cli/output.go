package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"
)

// printable returns users' text fit for one cell of one line: as it is, or
// quoted as in Go if it has anything that a terminal would obey or hide.
func printable(text string) string {
	hidden := func(r rune) bool { return !unicode.IsGraphic(r) }
	if !utf8.ValidString(text) || strings.ContainsFunc(text, hidden) || strings.HasPrefix(text, `"`) {
		return strconv.QuoteToGraphic(text)
	}
	return text
}

// escapeControls is printable for running text: it keeps lines and tabs, and adds no quotes.
func escapeControls(text string) string {
	var safe strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		char := text[:size]
		if r == utf8.RuneError || !unicode.IsGraphic(r) && r != '\n' && r != '\t' {
			char = strings.Trim(strconv.QuoteToGraphic(char), `"`)
		}
		safe.WriteString(char)
		text = text[size:]
	}
	return safe.String()
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && isatty.IsTerminal(file.Fd())
}

// printLine writes one line of results. Users' text must have been through printable.
func printLine(cmd *cobra.Command, format string, args ...any) error {
	_, err := fmt.Fprintf(cmd.OutOrStdout(), format+"\n", args...)
	return err
}

// printJSON writes one result as one line of JSON.
func printJSON(cmd *cobra.Command, result any) error {
	encoder := json.NewEncoder(inertJSON{cmd.OutOrStdout()})
	encoder.SetEscapeHTML(false)
	return encoder.Encode(result)
}

// inertJSON takes whole lines of JSON, and escapes what encoders leave and terminals
// obey: DEL, the C1 controls and the marks that reorder text. The JSON means the same.
type inertJSON struct{ to io.Writer }

func (w inertJSON) Write(line []byte) (int, error) {
	safe := make([]byte, 0, len(line))
	for _, r := range string(line) {
		if r == '\n' || unicode.IsGraphic(r) {
			safe = utf8.AppendRune(safe, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			safe = fmt.Appendf(safe, `\u%04x`, unit)
		}
	}
	if _, err := w.to.Write(safe); err != nil {
		return 0, err
	}
	return len(line), nil
}

// printTable writes rows in aligned columns, with each cell made printable.
func printTable(cmd *cobra.Command, rows [][]string) error {
	table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = printable(cell)
		}
		if _, err := fmt.Fprintln(table, strings.Join(cells, "\t")); err != nil {
			return err
		}
	}
	return table.Flush()
}
