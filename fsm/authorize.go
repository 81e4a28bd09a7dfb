package fsm

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/muster/muster/fsm/internal/access"
	"github.com/muster/muster/fsm/internal/rendezvous"
	"github.com/muster/muster/fsm/internal/txn"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// This file defines the permissions that each request needs, for every front end. docs/security.md has the same rules
// as a table.

// authorize returns an error if an authenticated caller may not make a valid request.
func (s *state) authorize(who access.Caller, req *pb.Request) *pb.Error {
	if who.IsRoot() {
		return nil
	}
	if err := s.permitsFence(who, req.GetFence()); err != nil {
		return err
	}
	return s.permits(who, req)
}

// permits checks a request's body. Any request that is not listed here needs root.
func (s *state) permits(who access.Caller, req *pb.Request) *pb.Error {
	scope := keyrange.ScopeOf(req.GetPrefix())
	switch body := req.GetBody().(type) {
	case *pb.Request_Txn:
		return s.permitsTxn(who, scope, body.Txn, map[int64]*pb.Error{})
	case *pb.Request_Wait:
		return firstError(body.Wait.GetKeys(), func(key []byte) *pb.Error { return who.Read(scope.Range(key, nil)) })
	case *pb.Request_ListWaits:
		return who.Read(scope.All())
	case *pb.Request_LeaseGrant, *pb.Request_LeaseGet, *pb.Request_ListLeases: // see filterResponse
		return nil
	case *pb.Request_LeaseRenew:
		return s.permitsLease(who, body.LeaseRenew.GetId())
	case *pb.Request_LeaseRevoke:
		return s.permitsLease(who, body.LeaseRevoke.GetId())
	case *pb.Request_RendezvousCommand:
		return s.permitsRendezvous(who, string(req.GetPrefix()), body.RendezvousCommand)
	case *pb.Request_RendezvousQuery:
		return s.permitsRendezvousQuery(who, string(req.GetPrefix()), body.RendezvousQuery)
	case *pb.Request_ListMembers:
		return nil
	case *pb.Request_GetStatus:
		if !body.GetStatus.GetHash() {
			return nil
		}
	case *pb.Request_JobCommand:
		return s.permitsJobCommand(who, body.JobCommand)
	case *pb.Request_JobQuery:
		return s.permitsJobQuery(who, body.JobQuery)
	case *pb.Request_AuthQuery:
		return permitsAuthQuery(who, body.AuthQuery)
	}
	return who.Root()
}

// filterResponse removes what the caller may not see from the response to a permitted read.
func (s *state) filterResponse(who access.Caller, req *pb.Request, response *pb.Response) *pb.Error {
	if result := response.GetAuth(); result != nil && req.GetAuthQuery().GetSelf() {
		result.Users, result.Roles = s.access.Describe(who) // the access table's Query does not know the caller
	}
	if who.IsRoot() {
		return nil
	}
	scope := keyrange.ScopeOf(req.GetPrefix())
	for _, key := range response.GetLease().GetKeys() {
		if s.permitsKeys(who, who.Read, scope.Range(key, nil)) != nil {
			return who.Denied("read all the keys of lease %d", response.GetLease().GetId())
		}
	}
	if list := response.GetLeases(); list != nil {
		list.Leases = slices.DeleteFunc(list.Leases, func(l *pb.Lease) bool {
			return s.permitsLease(who, l.GetId()) != nil
		})
	}
	return s.filterJobs(who, response.GetJobs())
}

func firstError[T any](items []T, permits func(T) *pb.Error) *pb.Error {
	for _, item := range items {
		if err := permits(item); err != nil {
			return err
		}
	}
	return nil
}

// permitsTxn checks both branches, so that a denial reveals nothing about the compares. leases caches the result for
// each lease, because checking one may scan all its keys.
func (s *state) permitsTxn(who access.Caller, scope keyrange.Scope, txn *pb.Txn, leases map[int64]*pb.Error) *pb.Error {
	permitsOp := func(op *pb.Op) *pb.Error { return s.permitsOp(who, scope, op, leases) }
	return cmp.Or(
		firstError(txn.GetCompares(), func(c *pb.Compare) *pb.Error {
			return s.permitsKeys(who, who.Read, scope.Range(c.GetKey(), c.GetEnd()))
		}),
		firstError(txn.GetSuccess(), permitsOp), firstError(txn.GetFailure(), permitsOp),
	)
}

func (s *state) permitsOp(who access.Caller, scope keyrange.Scope, op *pb.Op, leases map[int64]*pb.Error) *pb.Error {
	write := func(key, end []byte, returnsValues bool) *pb.Error {
		if returnsValues {
			return who.ReadWrite(scope.Range(key, end))
		}
		return s.permitsKeys(who, who.Write, scope.Range(key, end))
	}
	switch op := op.GetOp().(type) {
	case *pb.Op_Range:
		return s.permitsKeys(who, who.Read, scope.Range(op.Range.GetKey(), op.Range.GetEnd()))
	case *pb.Op_Lost:
		return who.Read(scope.Range(op.Lost.GetKey(), op.Lost.GetEnd()))
	case *pb.Op_QueueLength:
		return who.Read(scope.Range(op.QueueLength.GetKey(), nil))
	case *pb.Op_Put:
		lease := op.Put.GetLease()
		if _, checked := leases[lease]; !checked && lease != 0 {
			leases[lease] = s.permitsLease(who, lease)
		}
		return cmp.Or(write(op.Put.GetKey(), nil, op.Put.GetReturnPrevious()), leases[lease])
	case *pb.Op_Delete:
		return write(op.Delete.GetKey(), op.Delete.GetEnd(), op.Delete.GetReturnPrevious())
	case *pb.Op_Append:
		return write(op.Append.GetKey(), nil, false)
	case *pb.Op_Push:
		return write(op.Push.GetKey(), nil, false)
	case *pb.Op_Add:
		return write(op.Add.GetKey(), nil, true)
	case *pb.Op_Pop:
		return write(op.Pop.GetKey(), nil, true)
	case *pb.Op_Txn:
		return s.permitsTxn(who, scope, op.Txn, leases)
	}
	return who.Root()
}

// receiptPrefix is where a client without sessions, such as the Python package, stores a write's outcome for a retry to
// find. The rest of the key is a lease id in hexadecimal.
const receiptPrefix = ".muster/receipts/"

// permitsKeys checks keys with use, except that a receipt needs no role: it belongs to the owner of its lease.
func (s *state) permitsKeys(who access.Caller, use func(keyrange.Range) *pb.Error, keys keyrange.Range) *pb.Error {
	refusal := use(keys)
	if refusal == nil || !keys.Single {
		return refusal
	}
	name, isReceipt := strings.CutPrefix(keys.Start, receiptPrefix)
	if id, err := strconv.ParseInt(name, 16, 64); isReceipt && err == nil && name == strconv.FormatInt(id, 16) {
		if found, gone := s.findLease(id); gone != nil || found.Owner == who.Owner() {
			return gone
		}
	}
	return refusal
}

// permitsLease covers renewing a lease, revoking it and attaching keys to it. A lease has no owner if it was imported
// or granted before authentication was enabled; the caller then needs write access to everything under it.
func (s *state) permitsLease(who access.Caller, id int64) *pb.Error {
	found, exists := s.leases.Get(id)
	if !exists || found.Owner == who.Owner() {
		return nil
	}
	if found.Owner == 0 && s.work.usedUp() && s.keys.LeaseHasMoreKeysThan(id, smallWork/txn.KeyWork) {
		return errEntryBusy
	}
	if found.Owner != 0 || !s.mayWriteAllUnderLease(who, id) {
		return who.Denied("use lease %d, which belongs to another user", id)
	}
	return nil
}

// mayWriteAllUnderLease must check everything that endLease removes.
func (s *state) mayWriteAllUnderLease(who access.Caller, lease int64) bool {
	writeKey := func(key string) *pb.Error { return who.Write(keyrange.Range{Start: key, Single: true}) }
	keys := s.keys.LeasedKeys(lease)
	s.work.spend(int64(len(keys)) * txn.KeyWork)
	return firstError(keys, writeKey) == nil &&
		firstError(s.rendezvous.KeysOfLease(lease), who.Write) == nil &&
		(!s.jobs.HoldsNode(lease) || who.Agent() == nil)
}

// permitsFence hides a round's state, and why it ended, from callers who cannot read its keys. It ignores the caller's
// confinement, because a caller that is confined to a round may name that round.
func (s *state) permitsFence(who access.Caller, fence *pb.Token) *pb.Error {
	if keys, known := s.rendezvous.KeysOfFence(fence); known && who.Confine(nil).Read(keys) != nil {
		return who.Denied("use that round")
	}
	return nil
}

func (s *state) permitsRef(who access.Caller, ref *pb.NodeRef, use func(keyrange.Range) *pb.Error) *pb.Error {
	if keys, known := s.rendezvous.KeysOfRef(ref); known && use(keys) != nil {
		return who.Denied("use that run") // without revealing the run's name
	}
	return nil
}

func (s *state) permitsRendezvous(who access.Caller, prefix string, cmd *pb.RendezvousCommand) *pb.Error {
	switch cmd := cmd.GetCommand().(type) {
	case *pb.RendezvousCommand_Join:
		return cmp.Or(who.ReadWrite(rendezvous.RunKeys(prefix, cmd.Join.GetId())),
			s.permitsLease(who, cmd.Join.GetLease()))
	case *pb.RendezvousCommand_Report:
		return s.permitsRef(who, cmd.Report.GetRef(), who.ReadWrite)
	case *pb.RendezvousCommand_Arrive:
		return cmp.Or(
			who.ReadWrite(rendezvous.BarrierKey(prefix, cmd.Arrive.GetName())),
			s.permitsLease(who, cmd.Arrive.GetLease()), s.permitsFence(who, cmd.Arrive.GetRound()),
		)
	case *pb.RendezvousCommand_DeleteBarrier:
		return who.Write(rendezvous.BarrierKey(prefix, cmd.DeleteBarrier.GetName()))
	}
	return who.Root()
}

func (s *state) permitsRendezvousQuery(who access.Caller, prefix string, q *pb.RendezvousQuery) *pb.Error {
	switch q := q.GetQuery().(type) {
	case *pb.RendezvousQuery_AwaitView:
		return s.permitsRef(who, q.AwaitView.GetRef(), who.Read)
	case *pb.RendezvousQuery_ListRuns:
		return who.Read(keyrange.ScopeOf([]byte(prefix)).All())
	case *pb.RendezvousQuery_GetRun:
		return who.Read(rendezvous.RunKeys(prefix, q.GetRun.GetId()))
	case *pb.RendezvousQuery_AwaitBarrier:
		return cmp.Or(who.Read(rendezvous.BarrierKey(prefix, q.AwaitBarrier.GetName())),
			s.permitsFence(who, q.AwaitBarrier.GetRound()))
	case *pb.RendezvousQuery_GetBarrier:
		return who.Read(rendezvous.BarrierKey(prefix, q.GetBarrier.GetName()))
	}
	return who.Root()
}

func permitsAuthQuery(who access.Caller, q *pb.AuthQuery) *pb.Error {
	switch q := q.GetQuery().(type) {
	case *pb.AuthQuery_Check:
		return who.Has(q.Check)
	case *pb.AuthQuery_Self:
		return nil
	case *pb.AuthQuery_User:
		if q.User == who.Name() {
			return nil
		}
	case *pb.AuthQuery_Role:
		if who.Holds(q.Role) {
			return nil
		}
	}
	return who.Root()
}
