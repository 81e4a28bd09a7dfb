package agent

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/wholefile"
	pb "github.com/muster/muster/proto/muster/v1"
)

// recordName is the file in a workspace that holds its record. Other agents request it by that name too.
const recordName = "work.json"

var errDeleted = errors.New("checkpoint files have been deleted from the workspace, and are not in storage")

// record says whose models and outputs a workspace holds, and what is still to be done with them.
type record struct {
	// Attempt is the latest attempt that ran here, and NodeRank its node rank. An Attempt of zero means that the
	// workspace's files must not be used.
	Attempt  uint32 `json:"attempt"`
	NodeRank uint32 `json:"node_rank"`
	// Ranks has, for a job whose ranks move between nodes, the latest attempt in which each global rank ran here.
	Ranks map[int]uint32 `json:"ranks,omitempty"`
	// Folder chooses the workspace's folder in storage; see outputs.Layout.NodeFrom.
	Folder uint32 `json:"folder,omitempty"`
	// Written says that the job has written checkpoints.
	Written bool `json:"written,omitempty"`
	// Running is cleared once the task is gone and CutOff is known. If a new agent finds it set, the previous agent
	// died.
	Running bool     `json:"running,omitempty"`
	CutOff  []string `json:"cut_off,omitempty"`
	// NeverWhole are the files of CutOff that have no whole version. Deleted are stored files that the job deleted, and
	// that a restart gets in place of a save that was interrupted.
	NeverWhole []string `json:"never_whole,omitempty"`
	Deleted    []string `json:"deleted,omitempty"`
	// Checkpoints counts the checkpoint files that the task left, without NeverWhole. It is nil if no agent saw the
	// task end.
	Checkpoints *int `json:"checkpoints,omitempty"`
	// Pending says that storage may lack some of the files, and Saved that it has all of them. Failing says that the
	// upload fails, so a restart should not wait for it.
	Pending bool `json:"pending,omitempty"`
	Saved   bool `json:"saved,omitempty"`
	Failing bool `json:"failing,omitempty"`
	// Superseded says that a later attempt on another node has made the files unnecessary.
	Superseded bool `json:"superseded,omitempty"`
}

// countCheckpoints counts the distinct names that are checkpoints which a restart should get.
func (r record) countCheckpoints(spec *pb.JobSpec, names []string) int {
	found := map[string]bool{}
	for _, name := range names {
		if isCheckpoint(spec, name) {
			found[name] = true
		}
	}
	for _, name := range r.NeverWhole {
		delete(found, name)
	}
	return len(found)
}

// checkIntact returns errDeleted if the names have fewer checkpoints than the task is known to have left.
func (r record) checkIntact(spec *pb.JobSpec, names []string) error {
	if r.Checkpoints != nil && r.countCheckpoints(spec, names) < *r.Checkpoints {
		return errDeleted
	}
	return nil
}

// record returns false for a workspace without a record. The first release's agents wrote none.
func (d *workDir) record(w workspace.Dir) (record, bool) {
	d.recording.Lock()
	defer d.recording.Unlock()
	return d.recordLocked(w)
}

func (d *workDir) recordLocked(w workspace.Dir) (r record, found bool) {
	if r, found = d.unwritten[w]; found {
		return r, true
	}
	text, err := os.ReadFile(filepath.Join(string(w), recordName))
	if err != nil || json.Unmarshal(text, &r) != nil {
		return record{}, false
	}
	return r, true
}

// updateRecord changes a record. If the write fails, the change is still kept in memory for as long as this agent runs.
func (d *workDir) updateRecord(w workspace.Dir, change func(*record)) error {
	d.recording.Lock()
	defer d.recording.Unlock()
	r, _ := d.recordLocked(w)
	change(&r)
	d.unwritten[w] = r
	root, err := os.OpenRoot(string(w))
	if err != nil {
		return err
	}
	defer root.Close()
	err = wholefile.Write(root, recordName, wholefile.Attributes{}, func(to io.Writer) error {
		return json.NewEncoder(to).Encode(r)
	})
	if err == nil {
		delete(d.unwritten, w)
	}
	return err
}

func (d *workDir) forget(w workspace.Dir) {
	d.recording.Lock()
	defer d.recording.Unlock()
	delete(d.unwritten, w)
}

// answer serves the workspaces' files. A record comes from memory, since its file may be out of date on a full disk.
func (d *workDir) answer(query *pb.FileQuery) (*pb.FileAnswer, error) {
	w, read := workspace.Of(d.path, query.GetJob(), query.GetSerial()), query.GetRead()
	if string(query.GetPath()) != recordName || read == nil {
		return w.Answer(query)
	}
	r, found := d.record(w)
	if !found {
		return w.Answer(query)
	}
	text, err := json.Marshal(r)
	size := int64(len(text))
	from := min(max(read.GetOffset(), 0), size)
	to := min(from+int64(min(read.GetLength(), backend.ChunkBytes)), size)
	return &pb.FileAnswer{Files: []*pb.FileInfo{{Path: query.GetPath(), Size: size}}, Data: text[from:to]}, err
}
