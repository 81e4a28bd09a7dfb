package schedule

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/muster/muster/internal/tools/chaos/fault"
)

const (
	defaultAfter, defaultFor = time.Second, 2 * time.Second
	// maxStepPart keeps a fault well below the ten minutes after which an idle session expires.
	maxStepPart = 5 * time.Minute
	example     = `"- {fault: kill-leader, after: 1s, for: 2s}"`
)

// Parse reads a schedule file: a YAML list in which each step is a fault's name, or a mapping of fault, after and for.
// With etcd, it rejects the faults that need muster.
func Parse(text []byte, etcd bool) (Schedule, error) {
	var schedule Schedule
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		list := document.Content[0]
		if list.Kind != yaml.SequenceNode && list.ShortTag() != "!!null" {
			return nil, errorAt(list, "expected a list of steps, such as %s", example)
		}
		for _, item := range list.Content {
			step, err := parseStep(resolve(item))
			if err != nil {
				return nil, err
			}
			if etcd && step.Fault.MusterOnly() {
				return nil, errorAt(item, "%s acts inside muster, and cannot be done to another server",
					step.Fault.Name)
			}
			schedule = append(schedule, step)
		}
	}
	if len(schedule) == 0 {
		return nil, fmt.Errorf("there are no steps; add one such as %s", example)
	}
	return schedule, nil
}

func parseStep(node *yaml.Node) (step Step, err error) {
	step = Step{After: defaultAfter, For: defaultFor}
	switch node.Kind {
	case yaml.ScalarNode:
		step.Fault, err = parseFault(node)
		return step, err
	case yaml.SequenceNode:
		return step, errorAt(node, "expected one step, such as %s", example)
	}
	seen := map[string]bool{}
	for i := 0; i < len(node.Content); i += 2 {
		key, value := node.Content[i], resolve(node.Content[i+1])
		switch {
		case seen[key.Value]:
			err = errorAt(key, `%q is given twice; begin each step with "- "`, key.Value)
		case key.Value == "fault":
			step.Fault, err = parseFault(value)
		case key.Value == "after":
			step.After, err = parseDuration(key.Value, value)
		case key.Value == "for":
			step.For, err = parseDuration(key.Value, value)
		default:
			err = errorAt(key, "a step has no %q, only fault, after and for", key.Value)
		}
		if err != nil {
			return step, err
		}
		seen[key.Value] = true
	}
	if !seen["fault"] {
		return step, errorAt(node, "the step names no fault; write it as %s", example)
	}
	return step, nil
}

func parseFault(node *yaml.Node) (fault.Fault, error) {
	found, ok := fault.Named(node.Value)
	if !ok {
		return found, errorAt(node, "there is no fault %q; 'muster chaos --list-faults' names them", node.Value)
	}
	return found, nil
}

func parseDuration(key string, node *yaml.Node) (time.Duration, error) {
	d, err := time.ParseDuration(node.Value)
	if err != nil || d < 0 || d > maxStepPart {
		return 0, errorAt(node, "%s is %q, but must be a time with its unit, such as 500ms or 2s, of at most 5m",
			key, node.Value)
	}
	return d, nil
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func errorAt(node *yaml.Node, format string, args ...any) error {
	return fmt.Errorf("line %d: %s", node.Line, fmt.Sprintf(format, args...))
}
