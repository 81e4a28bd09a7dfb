package fsm

import (
	"fmt"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Applied describes the effects of one log entry. Nothing in it may be modified.
type Applied struct {
	Batches []BatchResult
	Changes []Change
	// Pushes names a queue once for each item added to it.
	Pushes []string
	// Topics names the blocked reads that should be retried.
	Topics []string
	// Imported is set if the keys were replaced by an import or restore, which Changes does not show.
	Imported bool
	// AccessChanged is set if open waits and watches may have lost their permission.
	AccessChanged bool
	// Published is set if a member announced its client URLs.
	Published bool
	// VersionRaised is set for the first entry of a higher cluster version.
	VersionRaised bool
	// StateChecks are the entry's steps of the check that compares the members' state hashes.
	StateChecks   []*logpb.StateCheck
	AlarmsChanged bool
	// Revision is the store's revision after the entry.
	Revision int64
}

// BatchResult has one reply for each command of a batch.
type BatchResult struct {
	Origin, ID uint64
	Replies    []*pb.Reply
}

// Apply applies the log entry at index, unless the state already includes it. An error means that the entry cannot be
// decoded, and the replica must stop.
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
	s.applied = applied
	s.tokensIssued = 0
	if format := uint32(data[0]); format > s.version {
		s.version = format
		applied.VersionRaised = true
	}
	s.begin(index, term, entry)
	for _, batch := range batches {
		applied.Batches = append(applied.Batches, s.applyBatch(batch))
	}
	// Expire last, so that a renewal in this entry still counts.
	s.expire()
	if version := s.access.Version(); version != m.accessVersion.Load() {
		m.accessVersion.Store(version)
		applied.AccessChanged = true
	}
	m.version.Store(s.version)
	s.applied = nil
	s.work = nil
	applied.Revision = s.keys.Revision
	return applied, nil
}

func (s *state) begin(index, term uint64, entry *logpb.Entry) {
	outage := term != s.term
	s.index, s.term = index, term
	s.unixMillis = entry.GetStamp().GetUnixMs()
	s.limits = limitsOf(entry)
	if s.version >= 2 {
		s.work = &workBudget{}
	}
	if s.incarnation == 0 {
		s.incarnation = entry.GetIncarnation()
		s.finishRevisionBump()
	}
	// Ignore a timestamp from an earlier term: it comes from a deposed leader.
	if stamp := entry.GetStamp(); stamp.GetTerm() == term {
		s.now = max(s.now, stamp.GetTimeMs())
		outage = outage || stamp.GetAfterOutage()
	}
	if outage {
		s.leases.ExtendAfterOutage(s.now)
	}
	// Compact before applying the commands, so that watchers get a chance to see this entry's changes.
	if limit := entry.GetHistoryLimitBytes(); limit > 0 {
		s.keys.Trim(limit)
	}
}

func (s *state) applyBatch(batch *logpb.Batch) BatchResult {
	result := BatchResult{
		Origin: batch.GetOrigin(), ID: batch.GetId(), Replies: make([]*pb.Reply, len(batch.GetCommands())),
	}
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

// commit ends a keyspace transaction and adds its changes to s.applied.
func (s *state) commit() {
	changes, pushes := s.keys.Commit()
	s.applied.Changes = append(s.applied.Changes, changes...)
	s.applied.Pushes = append(s.applied.Pushes, pushes...)
}

// NewToken returns a unique token. Its serial is the entry's index followed by a counter within the entry.
func (s *state) NewToken() *pb.Token {
	const countBits = 24
	s.tokensIssued++
	return &pb.Token{Incarnation: s.incarnation, Serial: s.index<<countBits + s.tokensIssued}
}
