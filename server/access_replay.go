package server

import (
	"sync"
	"sync/atomic"

	"github.com/hashicorp/raft"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A restarted member has only its last snapshot's state until a leader says how much of
// its log has committed. If that log turned access control on or took a permission away,
// the old state would show keys to callers whom this member has already refused. So the
// reads and watches that need no quorum do need one until the member is past those entries.

// accessReplay is the last entry that may change the rules, among those that were
// not applied when the first such read came.
type accessReplay struct {
	search sync.Once
	index  atomic.Uint64
}

// accessIsStale reports whether the member must catch up before it judges any read.
func (s *Server) accessIsStale() bool {
	s.accessReplay.search.Do(func() {
		index := s.lastAccessChange()
		s.accessReplay.index.Store(index)
		if index > 0 {
			go func() {
				// The entry may never commit, and an idle cluster may never reach its index.
				if s.catchUp(s.ctx, s.ctx) {
					s.accessReplay.index.Store(0)
				}
			}()
		}
	})
	index := s.accessReplay.index.Load()
	return index > 0 && s.applied.load() < index
}

// lastAccessChange searches the entries that are not applied. It returns 0 if
// there is none, or if access control is off throughout them.
func (s *Server) lastAccessChange() (found uint64) {
	applied, enabled := s.applied.load(), s.machine.AuthEnabled()
	for index := s.raft.LastIndex(); index > applied && (found == 0 || !enabled); index-- {
		commands, err := s.authCommandsAt(index)
		if err != nil { // raft has just removed it, perhaps, so assume the worst
			return max(found, index)
		}
		for _, command := range commands {
			found = max(found, index)
			enabled = enabled || command.GetAction() == pb.AuthCommand_ACTION_ENABLE
		}
	}
	if !enabled {
		return 0
	}
	return found
}

func (s *Server) authCommandsAt(index uint64) (commands []*pb.AuthCommand, _ error) {
	var stored raft.Log
	if err := s.disk.Log.GetLog(index, &stored); err != nil || stored.Type != raft.LogCommand || len(stored.Data) == 0 {
		return nil, err
	}
	var entry logpb.Entry
	if err := entry.UnmarshalVT(stored.Data[1:]); err != nil { // the first byte is the format
		return nil, err
	}
	for _, encoded := range entry.GetBatches() {
		var batch logpb.Batch
		if err := batch.UnmarshalVT(encoded); err != nil {
			return nil, err
		}
		for _, command := range batch.GetCommands() {
			if change := command.GetCall().GetRequest().GetAuthCommand(); change != nil {
				commands = append(commands, change)
			}
		}
	}
	return commands, nil
}
