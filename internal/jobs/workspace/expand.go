package workspace

import (
	"path/filepath"
	"regexp"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Reference matches ${{name}}, and captures the name.
var Reference = regexp.MustCompile(`\$\{\{\s*([^{}]*?)\s*\}\}`)

// Remote matches a URL, or the name of something that is registered with Azure ML.
var Remote = regexp.MustCompile(`^(azureml:|git\+|[A-Za-z][A-Za-z0-9+.-]+://)`)

// Expand replaces ${{inputs.x}} and ${{outputs.x}}, without quoting. It leaves references that the job does not define.
func (d Dir) Expand(text string, spec *pb.JobSpec) string {
	return Reference.ReplaceAllStringFunc(text, func(written string) string {
		group, name, _ := strings.Cut(Reference.FindStringSubmatch(written)[1], ".")
		input, isInput := spec.GetInputs()[name]
		output, isOutput := spec.GetOutputs()[name]
		switch {
		case group == "inputs" && isInput && input.GetPath() == "":
			return input.GetValue()
		case group == "inputs" && isInput:
			return d.resolve(input.GetPath())
		case group == "outputs" && isOutput:
			return d.outputPath(name, output)
		}
		return written
	})
}

// resolve makes a path in the code absolute, since the command may change directory.
func (d Dir) resolve(path string) string {
	if filepath.IsAbs(path) || Remote.MatchString(path) {
		return path
	}
	return filepath.Join(d.Code(), path)
}

func (d Dir) outputPath(name string, output *pb.JobData) string {
	if output.GetPath() == "" || Remote.MatchString(output.GetPath()) {
		return d.Output(name)
	}
	return d.resolve(output.GetPath())
}
