package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backup"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/jobfiles"
)

const (
	backupPieceBytes = 1 << 20
	// maxBackups bounds the frozen states that backups keep in memory.
	maxBackups = 8
	// backupIdleTime is how long a backup waits to be asked for its next piece.
	backupIdleTime = time.Minute
	// backupGatherWait is how long a request for a piece waits for the jobs' code.
	backupGatherWait = 500 * time.Millisecond
)

// openBackup is encoded only as fast as it is read, so it costs no copy of the state or the code.
type openBackup struct {
	id       uint64
	revision int64
	// size may shrink until gathered is closed.
	size atomic.Int64
	// gathered is closed once this member has the jobs' code, or has failed to get it.
	gathered chan struct{}
	file     io.Reader
	idle     *time.Timer
	end      func()
}

// backups sends backups, piece by piece.
type backups struct {
	machine *fsm.Machine
	files   *jobfiles.Service
	health  *health
	logger  hclog.Logger
	served  prometheus.Counter

	open atomic.Int64
	// next holds each *openBackup under the backupPlace that may be asked for next, except while a piece is read.
	next sync.Map
}

type backupPlace struct {
	id     uint64
	offset int64
}

// read is for a member that has caught up with the request.
func (s *backups) read(req *pb.ReadBackup) (*pb.Response, error) {
	b, err := s.find(req)
	if err != nil {
		return nil, err
	}
	data, err := b.read(req.GetOffset())
	if err != nil {
		b.end()
		return nil, s.explain(err)
	}
	size := b.size.Load()
	if next := (backupPlace{b.id, req.GetOffset() + int64(len(data))}); next.offset < size {
		b.idle = time.AfterFunc(backupIdleTime, func() {
			if _, unread := s.next.LoadAndDelete(next); unread {
				b.end()
			}
		})
		s.next.Store(next, b)
	} else {
		b.end()
		s.served.Inc()
		s.logger.Info("backup sent", "revision", b.revision, "bytes", size)
	}
	return &pb.Response{Revision: b.revision, Backup: &pb.BackupPiece{Id: b.id, Data: data, Size: size}}, nil
}

// read returns no data while the code is being gathered, which can take longer than a caller waits for an answer.
func (b *openBackup) read(offset int64) ([]byte, error) {
	select {
	case <-b.gathered:
	case <-time.After(backupGatherWait):
		return nil, nil
	}
	data := make([]byte, min(backupPieceBytes, b.size.Load()-offset))
	_, err := io.ReadFull(b.file, data)
	return data, err
}

// explain has the caller start over if that may help.
func (s *backups) explain(err error) error {
	switch {
	case s.health.leaving.Err() != nil:
		return errBackupGone
	case errors.Is(err, errCodeUnavailable):
		return pb.Errorf(pb.Code_CODE_UNSPECIFIED, "member %s: %v", s.health.name(), err)
	default:
		return pb.Errorf(pb.Code_CODE_NOT_FOUND, "the backup was broken off by member %s: %v", s.health.name(), err)
	}
}

var errCodeUnavailable = errors.New("a backup must hold the code of every job that has not ended")

var errBackupGone = pb.Errorf(pb.Code_CODE_NOT_FOUND,
	"the backup was broken off: its member went away, or it was left unread for %v", backupIdleTime)

func (s *backups) find(req *pb.ReadBackup) (*openBackup, error) {
	if req.GetId() == 0 && req.GetOffset() == 0 {
		return s.begin()
	}
	found, _ := s.next.LoadAndDelete(backupPlace{req.GetId(), req.GetOffset()})
	b, ok := found.(*openBackup)
	if !ok {
		return nil, errBackupGone
	}
	b.idle.Stop()
	return b, nil
}

func (s *backups) begin() (*openBackup, error) {
	if s.open.Add(1) > maxBackups {
		s.open.Add(-1)
		return nil, pb.Errorf(pb.Code_CODE_BUSY,
			"member %s is already sending %d backups, which is its limit", s.health.name(), maxBackups)
	}
	snapshot := s.machine.Snapshot()
	stateBytes, err := backup.SnapshotSize(snapshot.Save)
	if err != nil {
		s.open.Add(-1)
		return nil, pb.Errorf(pb.Code_CODE_UNSPECIFIED, "cannot encode the state: %v", err)
	}
	ctx, end := context.WithCancel(s.health.running)
	r, w := io.Pipe()
	context.AfterFunc(ctx, func() {
		_ = r.Close()
		s.open.Add(-1)
	})
	b := &openBackup{id: rand.Uint64() | 1, gathered: make(chan struct{}), file: r, end: end}
	b.revision = snapshot.Status().GetRevision()
	jobs := oneForEachArchive(snapshot.JobsWithCode())
	var archives []backup.Archive
	for _, job := range jobs {
		s.files.Keep(ctx, job.GetCode()) // even if the job ends first
		archives = append(archives, s.archiveOf(job))
	}
	b.size.Store(backup.Size(stateBytes, archives...))
	go func() {
		code, err := s.gatherCode(ctx, jobs)
		b.size.Store(backup.Size(stateBytes, code...))
		close(b.gathered)
		if err == nil {
			err = backup.Write(w, snapshot.Save, code...)
		}
		_ = w.CloseWithError(err)
	}()
	return b, nil
}

// oneForEachArchive leaves one of the jobs that share their code, as those of a sweep do.
func oneForEachArchive(jobs []*pb.JobSpec) []*pb.JobSpec {
	seen := map[string]bool{}
	return slices.DeleteFunc(jobs, func(job *pb.JobSpec) bool {
		repeated := seen[job.GetCode().GetSha256()]
		seen[job.GetCode().GetSha256()] = true
		return repeated
	})
}

func (s *backups) archiveOf(job *pb.JobSpec) backup.Archive {
	code := job.GetCode()
	return backup.Archive{Code: code, Open: func() (io.ReadCloser, error) { return s.files.Unverified(code) }}
}

// gatherCode makes sure that this member has an intact copy of the jobs' code. It
// leaves out only what no member has, so that one lost archive does not prevent every backup.
func (s *backups) gatherCode(ctx context.Context, jobs []*pb.JobSpec) (code []backup.Archive, err error) {
	for _, job := range jobs {
		switch found, err := s.files.Gather(ctx, job.GetCode()); {
		case err != nil:
			return nil, fmt.Errorf("%w, and that of job %s cannot be had: %w; "+
				"start the members that are down, or cancel the job", errCodeUnavailable, job.GetId(), err)
		case found:
			code = append(code, s.archiveOf(job))
		default:
			s.logger.Warn("a backup lacks a job's code, because no member has it", "job", job.GetId())
		}
	}
	return code, nil
}
