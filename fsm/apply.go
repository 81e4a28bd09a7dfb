package fsm

import (
	"fmt"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Applied is what an entry did. Nothing in it may be modified.
type Applied struct {
	Batches []BatchResult
	Changes []Change
	// Pushes names a queue once for each item added to it.
	Pushes []string
	// Topics are those whose parked reads should be asked again.
	Topics []string
	// Imported says that the keys were replaced by a step that Changes does not show.
	Imported bool
	// AccessChanged says that open waits and watches may have lost their permission.
	AccessChanged bool
	// Published says that a member announced its client URLs.
	Published bool
	// VersionRaised says that this is the first entry of a higher cluster version.
	VersionRaised bool
	// StateChecks are the entry's steps in the comparison of states.
	StateChecks   []*logpb.StateCheck
	AlarmsChanged bool
	// Revision is the store's after the entry.
	Revision int64
}

// BatchResult has one reply for each command of a batch.
type BatchResult struct {
	Origin, ID uint64
	Replies    []*pb.Reply
}

// Apply runs the log entry at index, unless the state already covers it. An
// error means that the entry cannot be read, and the replica must stop.
func (m *Machine) Apply(index, term uint64, data []byte) (*Applied, error) {
	defer m.decoder.Release()
	entry, batches, err := m.decodeEntry(data)
	if err != nil {
		return nil, fmt.Errorf("log entry %d cannot be read: %w", index, err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.state
	applied := &Applied{Revision: s.keys.Revision}
	if index <= s.index {
		return applied, nil
	}
	s.applied, s.tokensIssued = applied, 0
	if format := uint32(data[0]); format > s.version {
		s.version, applied.VersionRaised = format, true
	}
	s.begin(index, term, entry)
	for _, batch := range batches {
		applied.Batches = append(applied.Batches, s.applyBatch(batch))
	}
	// Last, so that a renewal in this entry is in time.
	s.expire()
	if version := s.access.Version(); version != m.accessVersion.Load() {
		m.accessVersion.Store(version)
		applied.AccessChanged = true
	}
	m.version.Store(s.version)
	s.applied, s.work, applied.Revision = nil, nil, s.keys.Revision
	return applied, nil
}

func (s *state) begin(index, term uint64, entry *logpb.Entry) {
	outage := term != s.term
	s.index, s.term, s.unixMillis = index, term, entry.GetStamp().GetUnixMs()
	s.limits = limitsOf(entry)
	if s.version >= 2 {
		s.work = &workBudget{}
	}
	if s.incarnation == 0 {
		s.incarnation = entry.GetIncarnation()
		s.finishLeap()
	}
	// A stamp made in an earlier term comes from a clock that lost its say.
	if stamp := entry.GetStamp(); stamp.GetTerm() == term {
		s.now = max(s.now, stamp.GetTimeMs())
		outage = outage || stamp.GetAfterOutage()
	}
	if outage {
		s.leases.ForgiveOutage(s.now)
	}
	// First, so that watchers get the chance to see this entry's changes.
	if limit := entry.GetHistoryLimitBytes(); limit > 0 {
		s.keys.Trim(limit)
	}
}

func (s *state) applyBatch(batch *logpb.Batch) BatchResult {
	result := BatchResult{Origin: batch.GetOrigin(), ID: batch.GetId(), Replies: make([]*pb.Reply, len(batch.GetCommands()))}
	for i, command := range batch.GetCommands() {
		if member := command.GetPublish(); member != nil {
			s.publish(member)
			s.applied.Published = true
			result.Replies[i] = &pb.Reply{}
		} else if issued := command.GetIssueToken(); issued != nil {
			result.Replies[i] = &pb.Reply{Error: s.access.Issue(issued)}
		} else if plan := command.GetPlan(); plan != nil {
			s.jobs.Commit(plan)
			result.Replies[i] = &pb.Reply{}
		} else if check := command.GetStateCheck(); check != nil {
			result.Replies[i] = s.applyStateCheck(check)
		} else {
			result.Replies[i] = s.applyCommand(command)
		}
	}
	return result
}

func (s *state) expire() {
	for id, due := s.leases.Overdue(s.now); due; id, due = s.leases.Overdue(s.now) {
		s.endLease(id, true)
	}
	s.rendezvous.Expire()
	s.jobs.Expire()
	s.expireImport()
	s.sessions.Expire(s.now, func(fence *pb.Token) bool { return s.checkFence(fence) == nil })
}

// commit ends a keyspace transaction and reports what it did.
func (s *state) commit() {
	changes, pushes := s.keys.Commit()
	s.applied.Changes = append(s.applied.Changes, changes...)
	s.applied.Pushes = append(s.applied.Pushes, pushes...)
}

// newToken's serial is the entry's index followed by a count within the entry.
func (s *state) newToken() *pb.Token {
	const countBits = 24
	s.tokensIssued++
	return &pb.Token{Incarnation: s.incarnation, Serial: s.index<<countBits + s.tokensIssued}
}
