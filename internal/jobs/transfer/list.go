package transfer

import (
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Selection chooses among a job's files. The zero value is all that its latest attempt's nodes have.
type Selection struct {
	// Content is "models", "logs" (with user_logs), "result", or "all", which adds outputs and tensorboard.
	Content string
	Ranks   []int
	// Node may also be one of an earlier attempt.
	Node string
}

// contents has the folders that each Content means.
var contents = map[string][]string{
	workspace.Models: {workspace.Models},
	workspace.Logs:   {workspace.Logs, workspace.UserLogsDir},
	workspace.Result: {workspace.Result},
	"all":            nil,
	"":               nil,
}

// File is one of a job's files. What belongs to a whole node counts as its first rank's.
type File struct {
	// Rank is -1 if the node has none.
	Rank int
	// Name is its path among the rank's files, such as "models/last.pt".
	Name string
	Info *pb.FileInfo

	remote remote
}

// Node is where the file lies.
func (f File) Node() string { return f.remote.node }

// List returns a job's files by rank. If some nodes cannot be asked, it returns
// the others' files with the error.
func List(ctx context.Context, files backend.Files, id string, selection Selection) ([]File, error) {
	return list(ctx, files, id, selection, nil)
}

// list asks only the nodes if stored is nil.
func list(ctx context.Context, files backend.Files, id string, selection Selection, stored *fallback) ([]File, error) {
	folders, known := contents[selection.Content]
	if !known {
		return nil, pb.Errorf(pb.Code_CODE_INVALID, "a job has no %q to download; choose models, logs, result or all",
			selection.Content)
	}
	job, err := getJob(ctx, files, id)
	if err != nil {
		return nil, err
	}
	remotes := remotesOf(files, job, selection.Node, selection.Ranks)
	if len(remotes) == 0 {
		return nil, notStarted(job)
	}
	names := map[string]string{workspace.UserLogsDir: workspace.UserLogsDir, workspace.RanksDir: ""}
	for folder, name := range workspace.OutputFolders(job.GetSpec()) {
		if top, _, _ := strings.Cut(name, "/"); folders == nil || slices.Contains(folders, top) {
			names[folder] = name
		}
	}
	if folders == nil {
		names[workspace.TensorBoardDir] = workspace.TensorBoardDir
	}
	paths := slices.Sorted(maps.Keys(names))
	listings, err := listAll(ctx, remotes, paths...)
	if err != nil {
		return nil, err
	}
	if stored != nil {
		stored.fillIn(ctx, job, listings, paths)
	}
	var found []File
	var failures []error
	rankNodes := nodesOfRanks(job, listings, selection.Node != "")
	for _, l := range listings {
		failures = append(failures, l.err)
		found = append(found, attribute(l, rankNodes, names)...)
	}
	found = slices.DeleteFunc(found, func(f File) bool {
		top, _, _ := strings.Cut(f.Name, "/")
		return folders != nil && !slices.Contains(folders, top) ||
			len(selection.Ranks) > 0 && !slices.Contains(selection.Ranks, f.Rank)
	})
	slices.SortStableFunc(found, func(a, b File) int { return a.Rank - b.Rank })
	if err := errors.Join(failures...); err != nil {
		return found, err
	}
	return found, noSuchRank(id, selection.Ranks, func(rank int) bool { return rankNodes[rank] != "" })
}

// rankOf splits a path that is one rank's own into the rank and its name.
func rankOf(file *pb.FileInfo) (rank int, name string, ok bool) {
	name = string(file.GetPath())
	if rank, _ := workspace.RankOfLog(name); rank != workspace.NoRank {
		return rank, name, true
	}
	return workspace.RankOfFile(name)
}

// nodesOfRanks finds each rank's node. A node may still have the files of a rank that
// it ran in an earlier attempt, so the agents' reports count, and failing those
// the newest file. asFound ignores the reports.
func nodesOfRanks(job *pb.Job, listings []listing, asFound bool) map[int]string {
	rankNodes, newest := map[int]string{}, map[int]int64{}
	for _, l := range listings {
		for _, file := range l.found {
			if rank, _, ok := rankOf(file); ok && file.GetModifiedUnixNs() >= newest[rank] {
				rankNodes[rank], newest[rank] = l.node, file.GetModifiedUnixNs()
			}
		}
	}
	for _, task := range job.GetTasks() {
		for _, process := range task.GetStatus().GetProcesses() {
			if !asFound {
				rankNodes[int(process.GetRank())] = task.GetNode()
			}
		}
	}
	return rankNodes
}

// attribute gives each of a node's files a rank and a name.
func attribute(l listing, rankNodes map[int]string, names map[string]string) (files []File) {
	first := workspace.NoRank
	for rank, node := range rankNodes {
		if node == l.node && (first == workspace.NoRank || rank < first) {
			first = rank
		}
	}
	seen := map[string]bool{} // one output may lie in another
	for _, info := range l.found {
		at := string(info.GetPath())
		if seen[at] {
			continue
		}
		seen[at] = true
		if rank, name, ok := rankOf(info); ok {
			if rankNodes[rank] == l.node {
				files = append(files, File{rank, name, info, l.remote})
			}
			continue
		}
		for folder := at; folder != "." && folder != "/"; folder = path.Dir(folder) {
			if names[folder] != "" {
				files = append(files, File{first, names[folder] + strings.TrimPrefix(at, folder), info, l.remote})
				break
			}
		}
	}
	return files
}
