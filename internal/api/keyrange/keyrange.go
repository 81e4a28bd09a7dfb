// Package keyrange holds the rules for prefixes and ranges of keys.
package keyrange

import (
	"fmt"
	"strings"
)

// ToEnd, as the end of a range, means "to the end of the prefix".
const ToEnd = "\x00"

// Scope is a request's prefix as it appears in stored keys: with its closing
// slash, or empty for the whole keyspace.
type Scope string

// ScopeOf returns the scope of a request's prefix.
func ScopeOf(prefix []byte) Scope {
	if len(prefix) == 0 {
		return ""
	}
	return Scope(string(prefix) + "/")
}

// Key returns the stored form of key.
func (s Scope) Key(key []byte) string { return string(s) + string(key) }

// Relative undoes Key.
func (s Scope) Relative(stored string) []byte { return []byte(stored[len(s):]) }

// All is every stored key in the scope.
func (s Scope) All() Range { return Range{Start: string(s), End: successor(string(s))} }

// Range resolves a request's key and end.
func (s Scope) Range(key, end []byte) Range {
	switch string(end) {
	case "":
		return Range{Start: s.Key(key), Single: true}
	case ToEnd:
		return Range{Start: s.Key(key), End: successor(string(s))}
	default:
		return Range{Start: s.Key(key), End: s.Key(end)}
	}
}

// Range is the one stored key Start, or [Start, End). An empty End is no bound.
type Range struct {
	Start, End string
	Single     bool
}

// Contains reports whether the stored key lies in r.
func (r Range) Contains(key string) bool {
	if r.Single {
		return key == r.Start
	}
	return key >= r.Start && (r.End == "" || key < r.End)
}

// IsPrefix reports whether r is exactly the keys that begin with Start.
func (r Range) IsPrefix() bool { return !r.Single && r.End == successor(r.Start) }

// End returns the end that, with start as the key, selects every key that
// begins with start.
func End(start []byte) []byte {
	if end := successor(string(start)); end != "" {
		return []byte(end)
	}
	return []byte(ToEnd)
}

// successor is the least string above all that begin with s; empty if none is.
func successor(s string) string {
	for i := len(s) - 1; i >= 0; i-- {
		if s[i] != 0xff {
			return s[:i] + string([]byte{s[i] + 1})
		}
	}
	return ""
}

// Join nests one prefix below another. Either may be empty.
func Join(outer, inner string) string {
	if outer == "" || inner == "" {
		return outer + inner
	}
	return outer + "/" + inner
}

// Segment escapes a name into one non-empty path segment, so that no name's
// keys can lie below another's. It escapes as url.PathEscape does, but by
// itself: stored keys are made with it, so it must never change.
func Segment(name string) string {
	if name == "" {
		return "%"
	}
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.~$&+:=@"
	escaped := make([]byte, 0, len(name))
	for _, b := range []byte(name) {
		if strings.IndexByte(plain, b) >= 0 {
			escaped = append(escaped, b)
		} else {
			escaped = fmt.Appendf(escaped, "%%%02X", b)
		}
	}
	return string(escaped)
}
