package disk

import (
	"path/filepath"

	"github.com/hashicorp/raft"
	"github.com/hashicorp/raft-wal/types"
)

// Faults are hooks with which a test injects faults into a data directory. Without them, nothing is wrapped.
type Faults struct {
	// Segments wraps the file system under raft-wal.
	Segments func(types.VFS) types.VFS
	// Intercept wraps each Step, and calls do to perform it. Bolt and raft's snapshot store open their own files, so
	// they can be delayed or failed only at this level.
	Intercept func(step Step, path string, do func() error) error
	// SegmentBytes, if set, replaces the size of new segments.
	SegmentBytes int
}

// Step is a write that Faults can intercept.
type Step int

// The steps. All but WriteSnapshot end with a sync.
const (
	WriteVotes Step = iota
	WriteBoltLog
	BeginSnapshot
	WriteSnapshot
	FinishOwnSnapshot
	FinishReceivedSnapshot
)

func (f *Faults) segmentBytes() int {
	if f == nil || f.SegmentBytes == 0 {
		return segmentBytes
	}
	return f.SegmentBytes
}

func (f *Faults) votes(path string, write func(votes) error) func(votes) error {
	return func(v votes) error { return f.Intercept(WriteVotes, path, func() error { return write(v) }) }
}

type faultyBoltLog struct {
	rawLog
	faults *Faults
	path   string
}

func (l faultyBoltLog) StoreLogs(entries []*raft.Log) error {
	return l.faults.Intercept(WriteBoltLog, l.path, func() error { return l.rawLog.StoreLogs(entries) })
}

func (l faultyBoltLog) DeleteRange(from, to uint64) error {
	return l.faults.Intercept(WriteBoltLog, l.path, func() error { return l.rawLog.DeleteRange(from, to) })
}

type faultySnapshots struct {
	*snapshotStore
	faults *Faults
	log    *checkedLog
}

func (s faultySnapshots) Create(version raft.SnapshotVersion, index, term uint64, configuration raft.Configuration,
	configurationIndex uint64, transport raft.Transport,
) (raft.SnapshotSink, error) {
	sink := faultySink{faults: s.faults, finish: FinishOwnSnapshot}
	if err := s.faults.Intercept(BeginSnapshot, s.dir, func() (err error) {
		sink.SnapshotSink, err = s.snapshotStore.Create(version, index, term, configuration,
			configurationIndex, transport)
		return err
	}); err != nil {
		return nil, err
	}
	// Only a snapshot received from the leader can be ahead of the log.
	if _, last := s.log.bounds(); index > last {
		sink.finish = FinishReceivedSnapshot
	}
	sink.path = filepath.Join(s.dir, sink.ID()+partialSuffix, stateFile)
	return sink, nil
}

type faultySink struct {
	raft.SnapshotSink
	faults *Faults
	path   string
	finish Step
}

func (s faultySink) Write(data []byte) (n int, err error) {
	err = s.faults.Intercept(WriteSnapshot, s.path, func() (err error) {
		n, err = s.SnapshotSink.Write(data)
		return err
	})
	return n, err
}

func (s faultySink) Close() error {
	err := s.faults.Intercept(s.finish, s.path, s.SnapshotSink.Close)
	if err != nil {
		_ = s.Cancel()
	}
	return err
}
