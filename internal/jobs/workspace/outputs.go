package workspace

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// OutputFolders maps the paths of a job's outputs to their names in a download.
func OutputFolders(spec *pb.JobSpec) map[string]string {
	folders := map[string]string{OutputsDir: "outputs", CodeLogsDir: Logs + "/node"} // separate from each rank's logs
	for name, output := range spec.GetOutputs() {
		at := path.Join(CodeDir, output.GetPath())
		if !path.IsAbs(output.GetPath()) && Within(at, CodeDir) && at != CodeDir && !Within(at, OutputsDir) {
			folders[at] = path.Join("outputs", name)
		}
	}
	return folders
}

func Within(name, folder string) bool { return name == folder || strings.HasPrefix(name, folder+"/") }

// Grows reports whether a path is a log or an event file, of which even a partial copy is useful.
func Grows(name string) bool {
	if Within(name, CodeLogsDir) { // trainers such as Lightning keep their checkpoints there too
		return path.Ext(name) == ".log" || strings.Contains(path.Base(name), "tfevents")
	}
	inRank := strings.SplitN(name, "/", 4)
	return Within(name, UserLogsDir) || Within(name, TensorBoardDir) ||
		len(inRank) == 4 && inRank[0] == RanksDir && inRank[2] == Logs
}

// PrepareOutputs creates each output's folder or, for a uri_file, its parent. It also creates ./outputs and ./logs,
// unless the job uses those names for something else.
func (d Dir) PrepareOutputs(spec *pb.JobSpec) error {
	usual := []string{d.join(OutputsDir), d.join(CodeLogsDir)}
	for name, output := range spec.GetOutputs() {
		folder := d.outputPath(name, output)
		if output.GetType() == "uri_file" {
			usual = slices.DeleteFunc(usual, func(name string) bool { return name == folder })
			folder = filepath.Dir(folder)
		}
		if err := os.MkdirAll(folder, 0o755); err != nil {
			return err
		}
	}
	for _, folder := range usual {
		if err := os.Mkdir(folder, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}
