package server

import (
	"context"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/muster/muster/internal/backup"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	backupPieceBytes = 1 << 20
	// maxBackups bounds the frozen states that backups keep in memory.
	maxBackups = 8
	// backupIdleTime is how long a backup waits to be asked for its next piece.
	backupIdleTime = time.Minute
)

// openBackup is encoded only as fast as it is read, so it costs no copy of the state.
type openBackup struct {
	id             uint64
	revision, size int64
	file           io.Reader
	idle           *time.Timer
	end            func()
}

// backupTable holds each backup under the request that may come next, and not at
// all while a piece is being read.
type backupTable struct {
	mu   sync.Mutex
	next map[backupPlace]*openBackup
	open int
}

type backupPlace struct {
	id     uint64
	offset int64
}

// readBackup is for a member that has caught up with the request.
func (s *Server) readBackup(req *pb.ReadBackup) (*pb.Response, error) {
	b, err := s.findBackup(req)
	if err != nil {
		return nil, err
	}
	data := make([]byte, min(backupPieceBytes, b.size-req.GetOffset()))
	if _, err := io.ReadFull(b.file, data); err != nil {
		b.end()
		return nil, errBackupGone
	}
	if next := (backupPlace{b.id, req.GetOffset() + int64(len(data))}); next.offset < b.size {
		s.backups.put(next, b)
	} else {
		b.end()
		s.metrics.backups.Inc()
		s.logger.Info("backup sent", "revision", b.revision, "bytes", b.size)
	}
	return &pb.Response{Revision: b.revision, Backup: &pb.BackupPiece{Id: b.id, Data: data, Size: b.size}}, nil
}

var errBackupGone = pb.Errorf(pb.Code_CODE_NOT_FOUND, "the backup was broken off: its member went away, or it was left unread for %v", backupIdleTime)

func (s *Server) findBackup(req *pb.ReadBackup) (*openBackup, error) {
	if req.GetId() == 0 && req.GetOffset() == 0 {
		return s.beginBackup()
	}
	b := s.backups.take(backupPlace{req.GetId(), req.GetOffset()})
	if b == nil {
		return nil, errBackupGone
	}
	return b, nil
}

func (s *Server) beginBackup() (*openBackup, error) {
	if !s.backups.count(+1) {
		return nil, pb.Errorf(pb.Code_CODE_BUSY, "member %s is already sending %d backups, which is its limit", s.self.Name, maxBackups)
	}
	snapshot := s.machine.Snapshot()
	size, err := backup.Size(snapshot.Save)
	if err != nil {
		s.backups.count(-1)
		return nil, pb.Errorf(pb.Code_CODE_UNSPECIFIED, "cannot encode the state: %v", err)
	}
	ctx, end := context.WithCancel(s.ctx)
	r, w := io.Pipe()
	go func() { _ = w.CloseWithError(backup.Write(w, snapshot.Save)) }()
	context.AfterFunc(ctx, func() {
		_ = r.Close()
		s.backups.count(-1)
	})
	return &openBackup{id: rand.Uint64() | 1, revision: snapshot.Status().GetRevision(), size: size, file: r, end: end}, nil
}

// count reports false, and changes nothing, if there would be too many.
func (t *backupTable) count(delta int) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open+delta > maxBackups {
		return false
	}
	t.open += delta
	return true
}

func (t *backupTable) put(place backupPlace, b *openBackup) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.next == nil {
		t.next = map[backupPlace]*openBackup{}
	}
	t.next[place] = b
	b.idle = time.AfterFunc(backupIdleTime, func() {
		if t.take(place) != nil {
			b.end()
		}
	})
}

func (t *backupTable) take(place backupPlace) *openBackup {
	t.mu.Lock()
	defer t.mu.Unlock()
	b := t.next[place]
	if b != nil {
		delete(t.next, place)
		b.idle.Stop()
	}
	return b
}
