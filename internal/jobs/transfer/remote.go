// Package transfer sends a job's code, follows its logs and downloads its
// outputs. It needs only a backend.Files, so it serves the client, and front
// ends both in a member and in a proxy.
package transfer

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// agentTimeout allows for an agent reconnecting to another member.
	agentTimeout = 10 * time.Second
	retryPause   = 100 * time.Millisecond
	// nodesAtOnce are listed at the same time.
	nodesAtOnce = 16
	// maxListed bounds the files in one folder of one node.
	maxListed = 1_000_000
)

func getJob(ctx context.Context, files backend.Files, id string) (*pb.Job, error) {
	req := ops.GetJob(&pb.GetJob{Id: id})
	req.Credential = auth.Credential(ctx)
	resp, err := files.Do(ctx, req)
	return resp.GetJobs().GetJob(), err
}

// remote is a job's workspace on one node.
type remote struct {
	files  backend.Files
	job    string
	serial uint64
	node   string
	// task is nil for a node of an earlier attempt.
	task *pb.Task
	// timeout is how long to wait for an agent that is away.
	timeout time.Duration
	// stored is set if storage stands in for the node.
	stored *fallback
}

// remotesOf returns the named node, or else those of the latest attempt that may have the ranks.
func remotesOf(files backend.Files, job *pb.Job, node string, ranks []int) (remotes []remote) {
	at := func(node string, task *pb.Task) remote {
		r := remote{files, job.GetSpec().GetId(), job.GetSerial(), node, task, agentTimeout, nil}
		if task.GetStatus().GetState() == pb.TaskState_TASK_STATE_LOST {
			r.timeout = 0
		}
		return r
	}
	for _, task := range job.GetTasks() {
		if node == "" || node == task.GetNode() {
			remotes = append(remotes, at(task.GetNode(), task))
		}
	}
	if node != "" && len(remotes) == 0 {
		return []remote{at(node, nil)}
	}
	unplaced := func(rank int) bool {
		return !slices.ContainsFunc(remotes,
			func(r remote) bool { return r.runs(rank) })
	}
	if len(ranks) == 0 || slices.ContainsFunc(ranks, unplaced) {
		return remotes
	}
	return slices.DeleteFunc(remotes, func(r remote) bool { return !slices.ContainsFunc(ranks, r.runs) })
}

// runs reports whether the node's agent has said that it has the rank.
func (r remote) runs(rank int) bool {
	return slices.ContainsFunc(r.task.GetStatus().GetProcesses(), func(p *pb.TaskProcess) bool {
		return int(p.GetRank()) == rank
	})
}

// noWorkspaceYet reports whether err only means that the task has yet to make its workspace.
func (r remote) noWorkspaceYet(err error) bool {
	return backend.HasCode(err, pb.Code_CODE_NOT_FOUND) && r.task != nil &&
		r.task.GetStatus().GetState() == pb.TaskState_TASK_STATE_ASSIGNED
}

// isNodeError reports whether an error concerns only one node, so that the others are still worth asking.
func isNodeError(err error) bool {
	return backend.HasCode(err, pb.Code_CODE_NODE_AWAY) || backend.HasCode(err, pb.Code_CODE_NOT_FOUND)
}

func (r remote) ask(ctx context.Context, query *pb.FileQuery) (*pb.FileAnswer, error) {
	query.Job, query.Serial, query.Node = r.job, r.serial, r.node
	for since := (time.Time{}); ; {
		answer, err := r.files.QueryFiles(ctx, query)
		if since.IsZero() {
			since = time.Now()
		}
		if !backend.HasCode(err, pb.Code_CODE_NODE_AWAY) || time.Since(since) >= r.timeout {
			return answer, err
		}
		if !wake.After(ctx, retryPause) {
			return nil, backend.Interrupted(ctx, pb.AsError(err), false)
		}
	}
}

// list returns the files at or below a path.
func (r remote) list(ctx context.Context, path string) (found []*pb.FileInfo, _ error) {
	for after := []byte(nil); len(found) <= maxListed; {
		page, err := r.ask(ctx, &pb.FileQuery{Path: []byte(path),
			Query: &pb.FileQuery_List{List: &pb.ListFiles{After: after}}})
		if err != nil {
			return nil, err
		}
		for _, file := range page.GetFiles() {
			if after = file.GetPath(); string(after) != path && !bytes.HasPrefix(after, []byte(path+"/")) {
				return nil, fmt.Errorf("node %s has listed %q, which is not in %q", r.node, after, path)
			}
		}
		if found = append(found, page.GetFiles()...); !page.GetMore() || len(page.GetFiles()) == 0 {
			return found, nil
		}
	}
	return nil, pb.Errorf(pb.Code_CODE_TOO_LARGE, "node %s has over %d files in %q", r.node, maxListed, path)
}

// read returns at most one chunk from offset up to end, and the file as it then was.
func (r remote) read(ctx context.Context, path []byte, offset, end int64) ([]byte, *pb.FileInfo, error) {
	read := &pb.ReadFile{Offset: offset, Length: uint32(min(end-offset, backend.ChunkBytes))}
	answer, err := r.ask(ctx, &pb.FileQuery{Path: path, Query: &pb.FileQuery_Read{Read: read}})
	if err != nil {
		return nil, nil, err
	}
	if len(answer.GetFiles()) != 1 || len(answer.GetData()) > int(read.Length) {
		return nil, nil, fmt.Errorf("node %s has not answered a read of %q as asked", r.node, path)
	}
	return answer.GetData(), answer.GetFiles()[0], nil
}

// listing is what one node has, or why that is unknown.
type listing struct {
	remote
	found []*pb.FileInfo
	err   error
}

// listAll lists the same paths on every node. It returns only an error that does not concern one node.
func listAll(ctx context.Context, remotes []remote, paths ...string) ([]listing, error) {
	listings := make([]listing, len(remotes))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(nodesAtOnce)
	for i, r := range remotes {
		group.Go(func() error {
			listings[i].remote = r
			for _, path := range paths {
				found, err := r.list(ctx, path)
				switch {
				case r.noWorkspaceYet(err):
					return nil
				case isNodeError(err):
					listings[i].err = err
					return nil
				case err != nil:
					return err
				}
				listings[i].found = append(listings[i].found, found...)
			}
			return nil
		})
	}
	return listings, group.Wait()
}

// noSuchRank is the error for the first of the wanted ranks that was not seen, if any.
func noSuchRank(job string, wanted []int, seen func(rank int) bool) error {
	for _, rank := range wanted {
		if !seen(rank) {
			return pb.Errorf(pb.Code_CODE_NOT_FOUND, "job %s has no files of a rank %d", job, rank)
		}
	}
	return nil
}

func notStarted(job *pb.Job) error {
	return pb.Errorf(pb.Code_CODE_NOT_FOUND, "job %s has no files: it is %s, and has not run",
		job.GetSpec().GetId(), job.GetStatus().GetState().Word())
}

// notes tells the user of problems that do not stop the work.
type notes func(string)

func (n notes) sayf(format string, args ...any) {
	if n != nil {
		n(fmt.Sprintf(format, args...))
	}
}
