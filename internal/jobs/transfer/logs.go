package transfer

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A follower looks every followPeriod, or every periodPerNode for each node if that is longer.
const (
	followPeriod  = 200 * time.Millisecond
	periodPerNode = 5 * time.Millisecond
)

// LogOptions chooses among a job's logs. The zero value is all that its latest attempt's nodes have.
type LogOptions struct {
	Ranks []int
	// Node may also be one of an earlier attempt.
	Node string
	// Path is a file in the workspace to read instead, such as user_logs/service_NAME.txt.
	Path string
	// Tail, if set, is how many of the last lines of each log to begin with.
	Tail *int
	// Follow waits for the job to start, and goes on through its restarts until it has ended.
	Follow bool
	// Note, if set, is told of what does not stop the reading.
	Note func(string)
}

// LogPiece is the next bytes of one log, as the job wrote them. It ends with a
// line unless that is very long, or its end is slow to come.
type LogPiece struct {
	Node string
	// Rank is -1 for output that is no one rank's.
	Rank int
	Data []byte
}

// Logs passes a job's logs to each.
func Logs(ctx context.Context, files backend.Files, id string, opts LogOptions, each func(LogPiece) error) error {
	job, err := getJob(ctx, files, id)
	if err != nil {
		return err
	}
	f := follower{LogOptions: opts, each: each, cursors: map[logKey]*cursor{}, away: map[string]bool{}}
	for before := []remote(nil); ; f.Tail = nil {
		// The job was read before its logs are, so nothing written before its end is missed.
		f.last = !opts.Follow || job.GetStatus().GetState().Final()
		remotes := remotesOf(files, job, opts.Node, opts.Ranks)
		failures, err := f.round(ctx, remotes, before)
		switch {
		case err != nil:
			return err
		case f.last && len(remotes) == 0:
			return notStarted(job)
		case f.last:
			return cmp.Or(errors.Join(failures...), f.missing(id))
		}
		before = remotes
		if !wake.After(ctx, max(followPeriod, time.Duration(len(remotes))*periodPerNode)) {
			return backend.Interrupted(ctx, nil, false)
		}
		serial := job.GetSerial()
		if job, err = getJob(ctx, files, id); err != nil {
			return err
		} else if job.GetSerial() != serial {
			return pb.Errorf(pb.Code_CODE_NOT_FOUND, "job %s has been forgotten, and its id is now another's", id)
		}
	}
}

type logKey struct{ node, path string }

type cursor struct {
	rank int
	// offset is how much has been passed on, and size how long the log was in the last round.
	offset, size int64
}

type follower struct {
	LogOptions
	each    func(LogPiece) error
	cursors map[logKey]*cursor
	away    map[string]bool
	last    bool
}

// round passes on the new output, and returns why some nodes could not be read. It also reads the nodes of the previous
// round once more, in case a restart has moved the job away from them.
func (f *follower) round(ctx context.Context, remotes, before []remote) (failures []error, _ error) {
	left := slices.DeleteFunc(before, func(b remote) bool {
		return slices.ContainsFunc(remotes, func(r remote) bool { return r.node == b.node })
	})
	all := slices.Concat(left, remotes)
	for i := range all {
		if !f.last || i < len(left) {
			all[i].timeout = 0 // the others' lines should not wait
		}
	}
	listings, err := listAll(ctx, all, cmp.Or(f.Path, workspace.UserLogsDir))
	if err != nil {
		return nil, err
	}
	for i, l := range listings {
		if l.err == nil {
			l.err = f.drainNode(ctx, l)
		}
		switch {
		case l.err == nil:
			delete(f.away, l.node)
		case !isNodeError(l.err):
			return nil, l.err
		case i < len(left):
		case f.last:
			failures = append(failures, l.err)
		case !f.away[l.node]:
			f.away[l.node] = true
			notes(f.Note).sayf("%v; still trying", l.err)
		}
	}
	return failures, nil
}

func (f *follower) drainNode(ctx context.Context, l listing) error {
	rankOf := func(file *pb.FileInfo) int {
		rank, _ := workspace.RankOfLog(string(file.GetPath()))
		return rank
	}
	slices.SortStableFunc(l.found, func(a, b *pb.FileInfo) int { return cmp.Compare(rankOf(a), rankOf(b)) })
	for _, file := range l.found {
		key := logKey{l.node, string(file.GetPath())}
		rank, isLog := workspace.RankOfLog(key.path)
		wanted := key.path == f.Path || isLog && (len(f.Ranks) == 0 || slices.Contains(f.Ranks, rank))
		if !wanted || file.GetProblem() != "" {
			continue
		}
		if f.cursors[key] == nil {
			start, err := f.start(ctx, l.remote, file)
			if err != nil {
				return err
			}
			f.cursors[key] = &cursor{rank: rank, offset: start}
		}
		if err := f.drain(ctx, l.remote, file, f.cursors[key]); err != nil {
			return err
		}
	}
	return nil
}

// start finds the offset of the last Tail lines.
func (f *follower) start(ctx context.Context, r remote, file *pb.FileInfo) (int64, error) {
	if f.Tail == nil {
		return 0, nil
	}
	lines := *f.Tail
	if lines <= 0 {
		return file.GetSize(), nil
	}
	// The last byte belongs to the last line, whether or not it is a newline.
	for end := file.GetSize() - 1; end > 0; end -= backend.ChunkBytes {
		offset := max(end-backend.ChunkBytes, 0)
		data, _, err := r.read(ctx, file.GetPath(), offset, end)
		if err != nil {
			return 0, err
		}
		for i := bytes.LastIndexByte(data, '\n'); i >= 0; i = bytes.LastIndexByte(data[:i], '\n') {
			if lines--; lines == 0 {
				return offset + int64(i) + 1, nil
			}
		}
	}
	return 0, nil
}

func (f *follower) drain(ctx context.Context, r remote, file *pb.FileInfo, c *cursor) error {
	size := file.GetSize()
	if size < c.offset { // the job has emptied it
		c.offset = 0
	}
	// An unfinished line waits one round for its end.
	flush := f.last || size == c.size
	for c.size = size; c.offset < size; {
		data, _, err := r.read(ctx, file.GetPath(), c.offset, size)
		if err != nil {
			return err
		}
		lineEnd, full := bytes.LastIndexAny(data, "\r\n")+1, len(data) == backend.ChunkBytes
		if lineEnd > 0 || !full && !flush {
			data = data[:lineEnd]
		}
		if len(data) == 0 {
			return nil
		}
		c.offset += int64(len(data))
		if err := f.each(LogPiece{r.node, c.rank, data}); err != nil {
			return err
		}
	}
	return nil
}

// missing is the error for what was asked for and never found.
func (f *follower) missing(job string) error {
	if f.Path == "" {
		cursors := slices.Collect(maps.Values(f.cursors))
		return noSuchRank(job, f.Ranks, func(rank int) bool {
			return slices.ContainsFunc(cursors, func(c *cursor) bool { return c.rank == rank })
		})
	}
	if len(f.cursors) == 0 {
		return pb.Errorf(pb.Code_CODE_NOT_FOUND, "job %s has no file %q", job, f.Path)
	}
	return nil
}
