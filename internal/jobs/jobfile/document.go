package jobfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"
)

// parseDocument returns the file's one document.
func parseDocument(text []byte) (*yaml.Node, error) {
	root, err := parseSyntax(text)
	if err != nil {
		return nil, explain(err, string(text))
	}
	// This finds repeated keys, and aliases that loop or multiply without bound.
	err = root.Decode(new(any))
	if many, ok := errors.AsType[*yaml.TypeError](err); ok {
		return nil, errors.New(strings.Join(many.Errors, "; "))
	}
	if err != nil {
		return nil, errors.New(strings.TrimPrefix(err.Error(), "yaml: "))
	}
	return root, nil
}

// hints say what usually lies behind the parser's words, if the text has the sign of it.
var hints = []struct{ words, sign, hint string }{
	{"", "\u00a0", "the file has no-break spaces, as text copied from a web page does"},
	{"cannot start any token", "```", "remove the lines of ```"},
	{"cannot start any token", "\t", "indent with spaces, not tabs"},
	{"tab character", "\t", "indent with spaces, not tabs"},
	{"mapping values are not allowed", "", `check the indentation, and put a value that has ": " in quotes; comments begin with #`},
	{"escape", `\`, `a backslash needs 'single quotes', or none`},
	{"hexdecimal", `\`, `a backslash needs 'single quotes', or none`},
	{"UTF-8", "", "save the file as UTF-8"},
}

func explain(err error, text string) error {
	words, isSyntax := strings.CutPrefix(err.Error(), "yaml: ")
	if !isSyntax {
		return err
	}
	for _, h := range hints {
		if strings.Contains(words, h.words) && strings.Contains(text, h.sign) {
			return fmt.Errorf("%s (%s)", words, h.hint)
		}
	}
	return errors.New(words)
}

func parseSyntax(text []byte) (*yaml.Node, error) {
	// YAML is almost a superset, but refuses the escapes with which JSON writes an emoji.
	if json.Valid(text) {
		tokens := json.NewDecoder(bytes.NewReader(text))
		tokens.UseNumber()
		return (&jsonReader{tokens: tokens, text: text}).node(), nil
	}
	var root *yaml.Node
	for documents := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		switch err := documents.Decode(&document); {
		case errors.Is(err, io.EOF) && root == nil:
			return nil, errors.New("the file is empty; a job needs at least a command")
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, err
		case isNull(document.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("line %d: a second document begins; a file holds one job", document.Line)
		default:
			root = document.Content[0]
		}
	}
}

func isNull(n *yaml.Node) bool { return n.ShortTag() == "!!null" }

// jsonReader turns valid JSON into YAML's nodes, with their lines.
type jsonReader struct {
	tokens   *json.Decoder
	text     []byte
	offset   int64
	newlines int
}

func (r *jsonReader) node() *yaml.Node {
	token, _ := r.tokens.Token()
	r.newlines += bytes.Count(r.text[r.offset:r.tokens.InputOffset()], []byte("\n"))
	r.offset = r.tokens.InputOffset()
	n := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: fmt.Sprint(token), Line: r.newlines + 1}
	switch token {
	case nil:
		n.Tag, n.Value = "!!null", "null"
		return n
	case json.Delim('{'):
		n.Kind, n.Tag = yaml.MappingNode, "!!map"
	case json.Delim('['):
		n.Kind, n.Tag = yaml.SequenceNode, "!!seq"
	default:
		return n
	}
	for r.tokens.More() {
		n.Content = append(n.Content, r.node())
	}
	_, _ = r.tokens.Token() // the closing bracket
	return n
}
