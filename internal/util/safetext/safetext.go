// Package safetext escapes users' text so that it cannot control the terminal that shows it.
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

// Cell makes text safe for one table cell. It returns the text unchanged, or Go-quoted if it has control or invisible
// characters.
func Cell(text string) string {
	hidden := func(r rune) bool { return !unicode.IsGraphic(r) }
	if !utf8.ValidString(text) || strings.ContainsFunc(text, hidden) || strings.HasPrefix(text, `"`) {
		return strconv.QuoteToGraphic(text)
	}
	return text
}

// Lines is like Cell for running text: it keeps newlines and tabs, and adds no quotes.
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

// JSON returns a writer that takes whole lines of JSON. It escapes the characters that JSON encoders pass through but
// terminals interpret: DEL, the C1 controls and bidirectional marks. The JSON's meaning is unchanged.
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
