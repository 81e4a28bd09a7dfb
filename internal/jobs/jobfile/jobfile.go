// Package jobfile reads Azure ML's command-job files, in YAML or JSON.
//
// Each block of the file is a function that lists the block's keys, so a new
// block is one more entry in File.job.
package jobfile

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/muster/muster/internal/util/textfile"
	"github.com/muster/muster/internal/util/yamlcheck"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	maxFileBytes = textfile.MiB
	// maxNodes is more keys and values than fit in the largest JobSpec.
	maxNodes = 100_000
	// maxErrors is how many mistakes are reported. Reading stops at the next one.
	maxErrors = 20
)

// File is a job file that has been read.
type File struct {
	// Spec lacks only its code.
	Spec *pb.JobSpec
	// Code is the local folder to send with the job, or "".
	Code     string
	Warnings []string

	// dir is where relative paths start.
	dir string
	// templates are the values that may refer to inputs and outputs.
	templates []value
}

// Read reads the file of the given name. Its error has a line for each mistake.
func Read(name string, from io.Reader) (*File, error) {
	top, text, err := readDocument(name, from)
	if err != nil {
		return nil, err
	}
	f := &File{Spec: &pb.JobSpec{Resources: &pb.JobResources{InstanceCount: 1}}}
	if f.dir, err = filepath.Abs(filepath.Dir(name)); err != nil {
		return nil, err
	}
	if isCommandJob(top) {
		f.job(top)
		f.checkReferences(strings.Split(string(text), "\n"))
	}
	if problems := locate(name, top.errors); len(problems) > maxErrors {
		return nil, fmt.Errorf("%s\nand more", strings.Join(problems[:maxErrors], "\n"))
	} else if len(problems) > 0 {
		return nil, errors.New(strings.Join(problems, "\n"))
	}
	if len(top.azureOnly) > 0 {
		f.Warnings = []string{
			fmt.Sprintf("%s: ignoring what only Azure ML uses: %s", name, strings.Join(top.azureOnly, ", ")),
		}
	}
	f.Warnings = append(f.Warnings, locate(name, top.warnings)...)
	return f, nil
}

func readDocument(name string, from io.Reader) (top value, text []byte, err error) {
	if text, err = textfile.ReadAll(name, from, maxFileBytes); err != nil {
		return top, nil, err
	}
	root, err := parseDocument(text)
	if err == nil {
		err = yamlcheck.Check(root, maxNodes)
	}
	if err != nil {
		return top, nil, fmt.Errorf("%s: %w", name, explain(err, string(text)))
	}
	return value{report: &report{}, node: root, line: root.Line}, text, nil
}

func locate(name string, notes []note) (lines []string) {
	slices.SortStableFunc(notes, func(a, b note) int { return cmp.Compare(a.line, b.line) })
	for _, n := range notes {
		lines = append(lines, fmt.Sprintf("%s: line %d: %s", name, n.line, n.text))
	}
	return lines
}

// isCommandJob refuses any other type by name, before its keys can be taken for mistakes.
func isCommandJob(top value) bool {
	kind, at := "command", top
	if v, ok := top.find("type"); ok {
		kind, at = v.text(), v
	} else if v, ok := top.find("$schema"); ok && strings.HasSuffix(v.node.Value, "Job.schema.json") {
		kind, at = strings.TrimSuffix(path.Base(v.node.Value), "Job.schema.json"), v
	} else if v, ok := top.find("jobs"); ok {
		kind, at = "pipeline", v
	} else if v, ok := top.find("trial", "search_space"); ok {
		kind, at = "sweep", v
	}
	if fold(kind) != "command" {
		at.errorf("jobs of type %q are not supported; muster runs only command jobs", kind)
	}
	return len(top.errors) == 0
}
