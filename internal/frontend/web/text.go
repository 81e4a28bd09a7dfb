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

// escape spells any bytes as text that can be read, typed and put in a URL: as
// in a Go string, but that a quotation mark stands for itself.
func escape(raw string) string {
	quoted := strconv.QuoteToGraphic(raw)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

// unescape undoes escape for one parameter.
func unescape(query url.Values, name string) (string, error) {
	text := query.Get(name)
	raw, err := strconv.Unquote(`"` + strings.ReplaceAll(text, `"`, `\"`) + `"`)
	if err != nil {
		return "", pb.Errorf(pb.Code_CODE_INVALID, `the %s %.256s has a broken escape: write a byte as \xff, and a backslash as \\`, name, text)
	}
	return raw, nil
}

// clip shortens text to about so many bytes, and splits no character.
func clip(text string, most int) string {
	if len(text) <= most {
		return text
	}
	return head(text, most) + "…"
}

func head(text string, most int) string {
	if len(text) <= most {
		return text
	}
	for least := most - utf8.UTFMax; most > least && !utf8.RuneStart(text[most]); {
		most--
	}
	return text[:most]
}

// cell is a user's bytes, fit for a table.
func cell(raw string) string { return escape(clip(raw, maxTextBytes)) }
