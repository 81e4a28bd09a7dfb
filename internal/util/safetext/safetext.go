// Package safetext keeps users' text from steering the terminal that shows it.
package safetext

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Cell returns text fit for one cell of one line: as it is, or quoted as in Go
// if it has anything that a terminal would obey or hide.
func Cell(text string) string {
	hidden := func(r rune) bool { return !unicode.IsGraphic(r) }
	if !utf8.ValidString(text) || strings.ContainsFunc(text, hidden) || strings.HasPrefix(text, `"`) {
		return strconv.QuoteToGraphic(text)
	}
	return text
}

// Lines is Cell for running text: it keeps lines and tabs, and adds no quotes.
func Lines(text string) string {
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

// JSON returns a writer that takes whole lines of JSON, and escapes what encoders leave and
// terminals obey: DEL, the C1 controls and the marks that reorder text. The JSON means the same.
func JSON(to io.Writer) io.Writer { return jsonWriter{to} }

type jsonWriter struct{ to io.Writer }

func (w jsonWriter) Write(line []byte) (int, error) {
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
