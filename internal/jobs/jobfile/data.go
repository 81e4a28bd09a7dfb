package jobfile

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

// local resolves a path against the job file's folder.
func (f *File) local(path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(f.dir, path)
}

func (f *File) code(v value) {
	if path := strings.TrimPrefix(v.slashed(), "file:"); workspace.Remote.MatchString(path) {
		v.mustBe("a folder on this machine")
	} else if path != "" {
		f.Code = f.local(path)
	}
}

func (f *File) input(v value) *pb.JobData {
	data := &pb.JobData{}
	before := len(v.errors)
	if v.node.Kind != yaml.MappingNode && !isNull(v.node) {
		data.Value = v.text()
		return data
	}
	v.block(keys{
		"type":    into(&data.Type, value.text),
		"path":    into(&data.Path, f.inputPath),
		"value":   into(&data.Value, value.text),
		"default": into(&data.Value, value.text),
	}, "mode", "description", "datastore", "path_on_compute", "optional", "min", "max", "enum")
	if _, literal := v.find("value", "default"); literal == (data.Path != "") && len(v.errors) == before {
		v.errorf("%s needs either a value or a path", v.path)
	}
	return data
}

// inputPath is the path as the job will see it. Only what lies in the code travels with the job.
func (f *File) inputPath(v value) string {
	if workspace.Remote.MatchString(v.node.Value) {
		v.warnf("%s is not fetched; the job gets %q as it stands", v.path, v.node.Value)
		return v.text()
	}
	path := strings.TrimPrefix(v.slashed(), "file:")
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	path = f.local(path)
	if inCode, err := filepath.Rel(f.Code, path); err == nil && filepath.IsLocal(inCode) {
		return filepath.ToSlash(inCode)
	}
	v.warnf("%s is outside the code and is not sent; the nodes must have %s", v.path, path)
	return path
}

func output(v value) *pb.JobData {
	data := &pb.JobData{}
	v.block(keys{
		"type": into(&data.Type, value.text),
		"path": func(v value) {
			switch path := v.slashed(); {
			case workspace.Remote.MatchString(path):
				v.warnf("%s is not written to; the output stays in the job's workspace", v.path)
			case path != "" && !filepath.IsAbs(path) && !filepath.IsLocal(path):
				v.errorf("%s, %q, leaves the job's folder; give an absolute path on the nodes, or none", v.path, path)
			default:
				data.Path = path
			}
		},
	}, "mode", "description", "name", "version")
	return data
}

// template is text that may refer to inputs and outputs.
func (f *File) template(v value) string {
	f.templates = append(f.templates, v)
	return v.text()
}

func (f *File) checkReferences(lines []string) {
	var known []string
	for group, names := range map[string]map[string]*pb.JobData{"inputs.": f.Spec.Inputs, "outputs.": f.Spec.Outputs} {
		for name := range maps.Keys(names) {
			known = append(known, group+name)
		}
	}
	slices.Sort(known)
	for _, v := range f.templates {
		for _, match := range workspace.Reference.FindAllStringSubmatch(v.node.Value, -1) {
			written, name := match[0], match[1]
			if _, defined := slices.BinarySearch(known, name); defined || v.full() {
				continue
			}
			at := v
			first := min(v.line-1, len(lines))
			at.line += max(slices.IndexFunc(lines[first:],
				func(line string) bool { return strings.Contains(line, written) }), 0)
			if near := nearest(name, known); near != "" {
				at.errorf("%s refers to %s, which the job does not define; did you mean ${{%s}}?",
					v.path, written, near)
			} else {
				at.errorf("%s refers to %s, which is none of the job's inputs or outputs", v.path, written)
			}
		}
		if strings.Contains(workspace.Reference.ReplaceAllString(v.node.Value, ""), "${{") {
			v.errorf("%s has a ${{ that no }} closes", v.path)
		}
	}
}
