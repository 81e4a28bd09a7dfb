package fsm

import (
	"cmp"
	"slices"

	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/fsm/internal/txn"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (s *state) applyCall(call *pb.Call, newSecret uint64) *pb.Reply {
	switch {
	case call.GetKind() == pb.Call_KIND_OPEN_SESSION:
		token := s.NewToken()
		token.Incarnation ^= newSecret
		s.sessions.Open(token.GetSerial(), newSecret, s.now)
		return &pb.Reply{Response: &pb.Response{Revision: s.keys.Revision, Session: token}}
	case call.GetRequest().GetLeaseRenew() != nil && call.GetSequence() == 0:
		return s.applyRequest(call.GetRequest())
	case call.GetSession() == nil || (call.GetSequence() == 0 && call.GetRequest() != nil):
		return &pb.Reply{Error: pb.Errorf(pb.Code_CODE_INVALID, "a write needs a session and a sequence number")}
	default:
		return s.sessions.Run(call, call.GetSession().GetIncarnation()^s.incarnation, s.now, s.applyRequest)
	}
}

func (s *state) applyRequest(req *pb.Request) *pb.Reply {
	err := cmp.Or(s.authErr, checks.Validate(req))
	if err == nil {
		err = s.authorize(s.caller, req)
	}
	if err == nil {
		err = s.checkFence(req.GetFence())
	}
	response := &pb.Response{}
	if err == nil {
		err = s.write(req, response)
	}
	if err != nil {
		return &pb.Reply{Error: err}
	}
	response.Revision = s.keys.Revision
	return &pb.Reply{Response: response}
}

func (s *state) write(req *pb.Request, response *pb.Response) (err *pb.Error) {
	switch body := req.GetBody().(type) {
	case *pb.Request_Txn:
		response.Txn, err = s.writeTxn(req)
	case *pb.Request_Compact:
		if err = s.work.take(compactionWork(s.keys.History)); err == nil {
			err = s.keys.Compact(body.Compact.GetRevision())
		}
	case *pb.Request_LeaseGrant:
		response.Lease, err = s.grantLease(body.LeaseGrant)
	case *pb.Request_LeaseRenew:
		response.Lease, err = s.renewLease(body.LeaseRenew.GetId())
	case *pb.Request_LeaseRevoke:
		if err = s.CheckLease(body.LeaseRevoke.GetId()); err == nil {
			s.endLease(body.LeaseRevoke.GetId(), body.LeaseRevoke.GetAbandon())
		}
	case *pb.Request_RendezvousCommand:
		response.Rendezvous, err = s.rendezvous.Apply(string(req.GetPrefix()), body.RendezvousCommand)
	case *pb.Request_JobCommand:
		response.Jobs, err = s.applyJobCommand(body.JobCommand)
	case *pb.Request_SetAlarm:
		err = s.setAlarm(body.SetAlarm.GetAlarm(), body.SetAlarm.GetClear())
	case *pb.Request_AuthCommand:
		err = s.access.Apply(body.AuthCommand)
	case *pb.Request_Import:
		response.ImportId, err = s.applyImport(body.Import)
	default:
		err = pb.Errorf(pb.Code_CODE_INVALID, "a read takes no sequence number")
	}
	return err
}

func (s *state) writeTxn(req *pb.Request) (*pb.TxnResult, *pb.Error) {
	rollbackWork, err := s.takeTxnWork(req)
	if err != nil {
		return nil, err
	}
	var share roundShare
	if s.version >= 2 {
		share = s.roundShare(req.GetFence())
	}
	full := s.full()
	before := s.keys.Size()
	result, err := txn.Write(s.keys, keyrange.ScopeOf(req.GetPrefix()), req.GetTxn(), s.CheckLease)
	if err == nil && full && s.keys.Size() > before {
		err = s.noSpace()
	}
	if err == nil && share.limit > 0 && s.keys.SizeOf(share.scope) > max(share.limit, share.size) {
		err = share.exceeded()
	}
	if err != nil {
		s.keys.Rollback()
		s.work.spend(rollbackWork)
		return nil, err
	}
	s.commit()
	return result, nil
}

func (s *state) publish(member *pb.Member) {
	others := slices.DeleteFunc(slices.Clone(s.members), func(m *pb.Member) bool { return m.GetId() == member.GetId() })
	s.members = slices.SortedFunc(slices.Values(append(others, member)), func(a, b *pb.Member) int {
		return cmp.Compare(a.GetId(), b.GetId())
	})
}
