package jobfile

import (
	"fmt"
	"iter"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
	"github.com/dustin/go-humanize"
	"go.yaml.in/yaml/v3"
)

// note is an error or a warning.
type note struct {
	line int
	text string
}

// report gathers all that is wrong with a file, so that one run shows it all.
type report struct {
	errors, warnings []note
	// azureOnly are the keys that were ignored.
	azureOnly []string
}

// full reports whether there are more mistakes than will be shown, so that reading can stop.
func (r *report) full() bool { return len(r.errors) > maxErrors }

// value is one place in the file. Its methods read it as a type. If it is not
// one they report that, and return a zero.
type value struct {
	*report
	node *yaml.Node
	// key is the last part of path, and line is where it stands.
	key, path string
	line      int
}

func (v value) errorf(format string, args ...any) {
	v.errors = append(v.errors, note{v.line, fmt.Sprintf(format, args...)})
}

func (v value) warnf(format string, args ...any) {
	v.warnings = append(v.warnings, note{v.line, fmt.Sprintf(format, args...)})
}

func (v value) mustBe(what string) {
	found := fmt.Sprintf("%.300q", v.node.Value)
	switch v.node.Kind {
	case yaml.MappingNode:
		found = "a block of keys"
	case yaml.SequenceNode:
		found = "a list"
	}
	subject := v.path
	if subject == "" {
		subject = "a job file"
	}
	v.errorf("%s must be %s, not %s", subject, what, found)
}

func followAlias(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// entries yields a mapping's values, and then those that `<<` merges in.
func (v value) entries() iter.Seq[value] {
	return func(yield func(value) bool) { v.yieldEntries(map[string]bool{}, yield) }
}

func (v value) yieldEntries(seen map[string]bool, yield func(value) bool) (more bool) {
	if v.node.Kind != yaml.MappingNode {
		if !isNull(v.node) {
			v.mustBe("lines of `key: value`")
		}
		return !v.full()
	}
	var merged []*yaml.Node
	for pair := range slices.Chunk(v.node.Content, 2) {
		switch key, node := followAlias(pair[0]), followAlias(pair[1]); {
		case key.ShortTag() == "!!merge" && node.Kind == yaml.SequenceNode:
			merged = node.Content
		case key.ShortTag() == "!!merge":
			merged = []*yaml.Node{node}
		case !seen[key.Value]:
			seen[key.Value] = true
			path := strings.TrimPrefix(v.path+"."+key.Value, ".")
			if v.full() || !yield(value{v.report, node, key.Value, path, key.Line}) {
				return false
			}
		}
	}
	for _, source := range merged {
		if v.node = followAlias(source); !v.yieldEntries(seen, yield) {
			return false
		}
	}
	return true
}

// find returns the first of the keys that a mapping gives a value.
func (v value) find(keys ...string) (value, bool) {
	if v.node.Kind == yaml.MappingNode {
		for entry := range v.entries() {
			if slices.Contains(keys, entry.key) && !isNull(entry.node) {
				return entry, true
			}
		}
	}
	return value{}, false
}

// keys says what to do with each key of a block. A nil is for one that has been read already.
type keys map[string]func(value)

// block reads a mapping whose keys are fixed. A null is as good as no key.
func (v value) block(known keys, azureOnly ...string) {
	for entry := range v.entries() {
		switch read, ok := known[entry.key]; {
		case ok && (read == nil || isNull(entry.node)):
		case ok:
			read(entry)
		case slices.Contains(azureOnly, entry.key):
			v.azureOnly = append(v.azureOnly, entry.path)
		default:
			entry.unknown(slices.Sorted(maps.Keys(known)), azureOnly)
		}
	}
}

func (v value) unknown(known, azureOnly []string) {
	home := homes[v.key]
	if near := nearest(v.key, slices.Concat(known, azureOnly)); near != "" {
		v.errorf("unknown key %q; did you mean %q?", v.path, near)
	} else if home != "" && home+"."+v.key != v.path {
		v.errorf("unknown key %q; it belongs under %q", v.path, home)
	} else {
		v.errorf("unknown key %q; the keys here are %s", v.path, strings.Join(known, ", "))
	}
}

// nearest returns the word that was probably meant, or "".
func nearest(word string, words []string) (best string) {
	const maxWordBytes = 200 // comparing a long one is costly, and it is no typo
	if len(word) > maxWordBytes {
		return ""
	}
	word = fold(word)
	least := max(len(word)/3, 2) + 1
	for _, candidate := range words {
		distance := levenshtein.ComputeDistance(word, fold(candidate))
		if len(word) >= 3 && strings.Contains(fold(candidate), word) { // "gpus", "env", "tier"
			distance = min(distance, 2)
		}
		if distance < least {
			best, least = candidate, distance
		}
	}
	return best
}

// fold makes TensorBoard the same as tensor_board.
func fold(word string) string {
	return separators.Replace(strings.ToLower(word))
}

var separators = strings.NewReplacer("_", "", "-", "", " ", "")

// text is a scalar as it was written, so 1e-3, 3.10 and 007 reach the job unchanged.
func (v value) text() string {
	switch {
	case v.node.Kind != yaml.ScalarNode:
		v.mustBe("text or a number")
	case strings.ContainsRune(v.node.Value, 0):
		v.errorf("%s has a NUL character", v.path)
	case !isNull(v.node):
		return v.node.Value
	}
	return ""
}

// slashed is a path that may have been written on Windows.
func (v value) slashed() string { return strings.ReplaceAll(v.text(), `\`, "/") }

func (v value) texts() map[string]string {
	texts := map[string]string{}
	for entry := range v.entries() {
		texts[entry.key] = entry.text()
	}
	return texts
}

// number also takes what is quoted, or has a point.
func (v value) number() (float64, bool) {
	number, err := strconv.ParseFloat(strings.TrimSpace(v.node.Value), 64)
	return number, err == nil
}

func (v value) count(least, most uint32) uint32 {
	number, ok := v.number()
	if !ok || number != math.Trunc(number) || number < float64(least) || number > float64(most) {
		v.mustBe(fmt.Sprintf("a whole number from %d to %d", least, most))
		return least
	}
	return uint32(number)
}

func (v value) port() uint32 { return v.count(0, math.MaxUint16) }

func (v value) milliseconds() int64 {
	text := strings.TrimSpace(v.node.Value)
	if seconds, ok := v.number(); ok {
		text = strconv.FormatFloat(seconds, 'f', -1, 64) + "s"
	}
	duration, err := time.ParseDuration(text)
	if err != nil || duration < 0 || duration > 0 && duration < time.Millisecond {
		v.mustBe("a number of seconds, or a duration such as 1h30m")
		return 0
	}
	return duration.Milliseconds()
}

func (v value) bytes() int64 {
	size, err := humanize.ParseBytes(strings.TrimSpace(v.node.Value))
	if err != nil || size > math.MaxInt64 {
		v.mustBe("a size such as 64GiB")
		return 0
	}
	return int64(size)
}

func (v value) boolean() bool {
	switch fold(v.node.Value) {
	case "true", "yes", "on":
		return true
	case "false", "no", "off":
	default:
		v.mustBe("true or false")
	}
	return false
}

// oneOf returns the word as it is listed, or "".
func (v value) oneOf(words ...string) string {
	given := fold(v.node.Value)
	if number, ok := v.number(); ok {
		given = fmt.Sprint(number)
	}
	if i := slices.IndexFunc(words, func(word string) bool { return fold(word) == given }); i >= 0 {
		return words[i]
	}
	v.mustBe("one of " + strings.Join(words, ", "))
	if near := nearest(v.node.Value, words); near != "" && len(v.node.Value) > 2 {
		v.errors[len(v.errors)-1].text += fmt.Sprintf("; did you mean %q?", near)
	}
	return ""
}

func choose[T any](v value, choices map[string]T) T {
	return choices[v.oneOf(slices.Sorted(maps.Keys(choices))...)]
}

// into is the entry of keys that stores a value.
func into[T any](field *T, read func(value) T) func(value) {
	return func(v value) { *field = read(v) }
}

// countInto is into for a whole number.
func countInto(field *uint32, least, most uint32) func(value) {
	return func(v value) { *field = v.count(least, most) }
}
