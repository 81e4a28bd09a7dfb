package fsm

import (
	"github.com/muster/muster/fsm/internal/keyspace"
	"github.com/muster/muster/fsm/internal/txn"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

type (
	Version = keyspace.Version
	Change  = keyspace.Change
	History = keyspace.History
)

// Read answers a valid read from the current state. A read that must block returns only a topic; call Read again once
// Applied.Topics contains that topic.
func (m *Machine) Read(req *pb.Request) (response *pb.Response, topic string, err *pb.Error) {
	if t := req.GetTxn(); (t != nil && !isSmallTxn(t)) || req.GetListLeases() != nil ||
		(req.GetJobQuery() != nil && !JobQueryParks(req)) {
		response, err = m.scan(req)
		return response, "", err
	}
	scope := keyrange.ScopeOf(req.GetPrefix())
	m.mu.RLock()
	defer m.mu.RUnlock()
	s := m.state
	if err := s.checkFence(req.GetFence()); err != nil {
		return nil, "", err
	}
	response = &pb.Response{Revision: s.keys.Revision}
	switch body := req.GetBody().(type) {
	case *pb.Request_Txn:
		response.Txn, err = txn.Read(&s.keys.View, scope, body.Txn)
	case *pb.Request_LeaseGet:
		response.Lease, err = s.getLease(scope, body.LeaseGet)
	case *pb.Request_AuthQuery:
		response.Auth, err = s.access.Query(body.AuthQuery)
	case *pb.Request_RendezvousQuery:
		response.Rendezvous, topic, err = s.rendezvous.Query(string(req.GetPrefix()), body.RendezvousQuery)
		if response.Rendezvous == nil && err == nil {
			return nil, topic, nil
		}
	case *pb.Request_JobQuery:
		response.Jobs, topic, err = s.jobs.Query(body.JobQuery)
		if response.Jobs == nil && err == nil {
			return nil, topic, nil
		}
	default:
		err = pb.Errorf(pb.Code_CODE_INVALID, "the state machine cannot answer a %T", body)
	}
	if err != nil {
		return nil, "", err
	}
	return response, "", nil
}

// isSmallTxn reports whether a transaction is cheap enough to run while holding the lock.
func isSmallTxn(t *pb.Txn) bool {
	const maxSteps = 64
	if len(t.GetCompares())+len(t.GetSuccess())+len(t.GetFailure()) > maxSteps {
		return false
	}
	for _, compare := range t.GetCompares() {
		if len(compare.GetEnd()) > 0 {
			return false
		}
	}
	for _, ops := range [][]*pb.Op{t.GetSuccess(), t.GetFailure()} {
		for _, op := range ops {
			r := op.GetRange()
			if op.GetTxn() != nil || op.GetLost() != nil || len(op.GetDelete().GetEnd()) > 0 ||
				r.GetRevision() > 0 || (len(r.GetEnd()) > 0 && !r.GetCountOnly()) {
				return false
			}
		}
	}
	return true
}

// isSingleOp reports whether a transaction has just one op, which the work budget always allows.
func isSingleOp(t *pb.Txn) bool {
	return len(t.GetCompares())+len(t.GetFailure()) == 0 && len(t.GetSuccess()) == 1 &&
		t.GetSuccess()[0].GetTxn() == nil
}

// scan reads from a frozen view, so that it does not block Apply.
func (m *Machine) scan(req *pb.Request) (*pb.Response, *pb.Error) {
	m.mu.Lock()
	s := m.state
	response, err := &pb.Response{Revision: s.keys.Revision}, s.checkFence(req.GetFence())
	var answer func()
	switch {
	case req.GetTxn() != nil:
		view := s.keys.Freeze()
		answer = func() { response.Txn, err = scanKeys(view, req) }
	case req.GetJobQuery() != nil:
		view := s.jobs.Freeze()
		answer = func() { response.Jobs, _, err = view.Query(req.GetJobQuery()) }
	default:
		leases, now := s.leases.Freeze(), s.now
		answer = func() { response.Leases = listLeases(leases, now) }
	}
	m.mu.Unlock()
	if err == nil {
		answer()
	}
	if err != nil {
		return nil, err
	}
	return response, nil
}

func scanKeys(view *keyspace.View, req *pb.Request) (*pb.TxnResult, *pb.Error) {
	if !isSingleOp(req.GetTxn()) {
		if _, err := estimateWork(view, req, readWorkFactor); err != nil {
			return nil, err
		}
	}
	return txn.Read(view, keyrange.ScopeOf(req.GetPrefix()), req.GetTxn())
}

// History returns a view of the current history, which later entries do not change.
func (m *Machine) History() History {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.state.keys.History
}

// Seen reports whether a key already satisfies a wait, and returns the version that does. The version is nil if the
// wait is satisfied by a queue.
func (m *Machine) Seen(key string, wait *pb.Wait) (*Version, bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	keys := m.state.keys
	if current := keys.Get(key); Satisfies(current, wait) {
		return current, true
	}
	if since := wait.GetSinceRevision(); since > 0 {
		if deleted := keys.DeletedAfter(key, since); Satisfies(deleted, wait) {
			return deleted, true
		}
	}
	return nil, wait.GetQueues() && keys.QueueLen(key) > 0
}

// Satisfies reports whether a version of a key, which may be nil, meets a wait's condition.
func Satisfies(version *Version, wait *pb.Wait) bool {
	if version == nil || wait.AtLeast == nil {
		return version != nil
	}
	// This runs for each waiter on each write to the key, and a value can be megabytes of digits.
	const maxNumberBytes = 1 << 10
	value := version.Value()
	count, ok := txn.LeadingDecimal(value[:min(len(value), maxNumberBytes)])
	return ok && count >= wait.GetAtLeast()
}
