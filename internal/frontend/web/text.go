package web

import (
	"net/url"
	"strconv"
	"strings"
	"unicode/utf8"

	pb "github.com/muster/muster/proto/muster/v1"
)

// maxTextBytes bounds a user's text in a table.
const maxTextBytes = 256

// escape turns any bytes into text that can be read, typed and put in a URL. It uses Go's string escapes, except that a
// quotation mark is not escaped.
func escape(raw string) string {
	quoted := strconv.QuoteToGraphic(raw)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

func unescape(query url.Values, name string) (string, error) {
	text := query.Get(name)
	raw, err := strconv.Unquote(`"` + strings.ReplaceAll(text, `"`, `\"`) + `"`)
	if err != nil {
		return "", pb.Errorf(pb.Code_CODE_INVALID,
			`the %s %.256s has a broken escape: write a byte as \xff, and a backslash as \\`, name, text)
	}
	return raw, nil
}

// clip shortens text to about maxBytes, without splitting a character.
func clip(text string, maxBytes int) string {
	if len(text) <= maxBytes {
		return text
	}
	return head(text, maxBytes) + "…"
}

func head(text string, maxBytes int) string {
	if len(text) <= maxBytes {
		return text
	}
	for least := maxBytes - utf8.UTFMax; maxBytes > least && !utf8.RuneStart(text[maxBytes]); {
		maxBytes--
	}
	return text[:maxBytes]
}

// cell clips and escapes a user's bytes for a table.
func cell(raw string) string { return escape(clip(raw, maxTextBytes)) }
