// Package yamlcheck refuses a parsed YAML document that would be costly to read. Call it before following any alias
// or decoding any node: the YAML library reports a key that is repeated n times with n² errors.
package yamlcheck

import (
	"fmt"

	"go.yaml.in/yaml/v3"
)

const (
	maxDepth     = 64
	maxKeyBytes  = 1 << 10
	maxTextBytes = 4 << 20
)

// Check returns an error if the document repeats a key, has a key that is not short text, or, once its aliases are
// expanded, is nested too deeply or holds too much text or more than maxNodes keys and values.
// Its own work is bounded by those limits.
func Check(root *yaml.Node, maxNodes int) error {
	c := checker{maxNodes: maxNodes, expanding: map[*yaml.Node]bool{}}
	return c.visit(root, 0)
}

type checker struct {
	maxNodes, nodes, textBytes int
	// expanding holds the anchors whose aliases are being followed.
	expanding map[*yaml.Node]bool
}

func (c *checker) visit(n *yaml.Node, depth int) error {
	if n.Kind == yaml.AliasNode {
		if c.expanding[n.Alias] {
			return fmt.Errorf("line %d: the anchor %.80q contains itself", n.Line, n.Value)
		}
		c.expanding[n.Alias] = true
		defer delete(c.expanding, n.Alias)
		return c.visit(n.Alias, depth)
	}
	c.nodes++
	c.textBytes += len(n.Value)
	switch {
	case depth > maxDepth:
		return fmt.Errorf("line %d: values are nested more than %d deep", n.Line, maxDepth)
	case c.nodes > c.maxNodes:
		return fmt.Errorf("there are more than %d keys and values, counting each use of an alias", c.maxNodes)
	case c.textBytes > maxTextBytes:
		return fmt.Errorf("there is more than %d MiB of text, counting each use of an alias", maxTextBytes>>20)
	}
	keyLines := map[string]int{}
	for i, child := range n.Content {
		if n.Kind == yaml.MappingNode && i%2 == 0 {
			if err := checkKey(child, keyLines); err != nil {
				return err
			}
		}
		if err := c.visit(child, depth+1); err != nil {
			return err
		}
	}
	return nil
}

func checkKey(key *yaml.Node, keyLines map[string]int) error {
	line := key.Line
	if key.Kind == yaml.AliasNode {
		key = key.Alias
	}
	if key.Kind != yaml.ScalarNode {
		return fmt.Errorf("line %d: a key must be text; put a value that begins with { or [ in quotes", line)
	}
	if len(key.Value) > maxKeyBytes {
		return fmt.Errorf("line %d: a key has %d bytes, over the limit of %d", line, len(key.Value), maxKeyBytes)
	}
	if first, repeated := keyLines[key.Value]; repeated {
		return fmt.Errorf("line %d: mapping key %q already defined at line %d", line, key.Value, first)
	}
	keyLines[key.Value] = line
	return nil
}
