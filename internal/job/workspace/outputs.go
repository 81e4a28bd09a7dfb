package workspace

import (
	"os"
	"path"
	"path/filepath"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// OutputFolders maps the paths of a job's outputs to their names in a download.
func OutputFolders(spec *pb.JobSpec) map[string]string {
	folders := map[string]string{OutputsDir: "outputs"}
	for name, output := range spec.GetOutputs() {
		at := path.Join(CodeDir, output.GetPath())
		if !path.IsAbs(output.GetPath()) && Within(at, CodeDir) && at != CodeDir && !Within(at, OutputsDir) {
			folders[at] = path.Join("outputs", name)
		}
	}
	return folders
}

// Within reports whether a path is at or below a folder.
func Within(name, folder string) bool { return name == folder || strings.HasPrefix(name, folder+"/") }

// Grows reports whether a path is a log or an event file, of which any beginning is of use.
func Grows(name string) bool {
	inRank := strings.SplitN(name, "/", 4)
	return Within(name, UserLogsDir) || Within(name, TensorBoardDir) || len(inRank) == 4 && inRank[0] == RanksDir && inRank[2] == Logs
}

// PrepareOutputs makes each output's folder or, for a uri_file, the folder above it.
func (d Dir) PrepareOutputs(spec *pb.JobSpec) error {
	for name, output := range spec.GetOutputs() {
		folder := d.outputPath(name, output)
		if output.GetType() == "uri_file" {
			folder = filepath.Dir(folder)
		}
		if err := os.MkdirAll(folder, 0o755); err != nil {
			return err
		}
	}
	return nil
}
