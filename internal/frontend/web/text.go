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

func first[T any](items []T, most int) []T { return items[:min(len(items), most)] }

// page is a part of a list.
type page[T any] struct {
	Items []T `json:"items"`
	Skip  int `json:"skip"`
	Size  int `json:"size"`
	Total int `json:"total"`
}

// pageOf returns the page that a parameter chooses, or the last if the list has shrunk.
func pageOf[T any](items []T, query url.Values, name string, size int) page[T] {
	skip, _ := strconv.Atoi(query.Get(name)) // anything else is the first page
	skip = max(0, min(skip, len(items)-1)) / size * size
	return page[T]{append([]T{}, first(items[skip:], size)...), skip, size, len(items)}
}

func convertPage[From, To any](p page[From], convert func(From) To) page[To] {
	return page[To]{each(p.Items, convert), p.Skip, p.Size, p.Total}
}

// each never returns nil, so that JSON has a list.
func each[From, To any](items []From, convert func(From) To) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}

// ahead orders those of which something is true before the rest.
func ahead(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}
