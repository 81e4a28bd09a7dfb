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

// hints give the usual cause of a parser's message, and apply if the file contains the given text.
var hints = []struct{ message, text, hint string }{
	{"", "\u00a0", "the file has no-break spaces, as text copied from a web page does"},
	{"cannot start any token", "```", "remove the lines of ```"},
	{"cannot start any token", "\t", "indent with spaces, not tabs"},
	{"tab character", "\t", "indent with spaces, not tabs"},
	{
		"mapping values are not allowed",
		"", `check the indentation, and put a value that has ": " in quotes; comments begin with #`,
	},
	{"escape", `\`, `a backslash needs 'single quotes', or none`},
	{"hexdecimal", `\`, `a backslash needs 'single quotes', or none`},
	{"UTF-8", "", "save the file as UTF-8"},
}

func explain(err error, text string) error {
	message, isSyntax := strings.CutPrefix(err.Error(), "yaml: ")
	if !isSyntax {
		return err
	}
	for _, h := range hints {
		if strings.Contains(message, h.message) && strings.Contains(text, h.text) {
			return fmt.Errorf("%s (%s)", message, h.hint)
		}
	}
	return errors.New(message)
}

// parseDocument returns the file's one document, with its aliases not yet expanded.
func parseDocument(text []byte) (*yaml.Node, error) {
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
