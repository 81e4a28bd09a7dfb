package server

import pb "github.com/muster/muster/proto/muster/v1"

// AuthEnabled reports whether access control is on, as far as this member has applied the log.
func (s *Server) AuthEnabled() bool { return s.machine.AuthEnabled() }

// vetoEnabling refuses a call that would turn access control on against
// CanEnableAuth. A no-op takes its place in the session, whose later writes
// would otherwise wait for its number.
func (s *Server) vetoEnabling(call *pb.Call, reply func(*pb.Reply)) (*pb.Call, func(*pb.Reply)) {
	if call.GetRequest().GetAuthCommand().GetAction() != pb.AuthCommand_ACTION_ENABLE || s.config.CanEnableAuth == nil {
		return call, reply
	}
	objection := s.config.CanEnableAuth()
	if objection == nil {
		return call, reply
	}
	noOp := &pb.Call{Session: call.GetSession(), Sequence: call.GetSequence(), Acknowledged: call.GetAcknowledged()}
	return noOp, func(outcome *pb.Reply) {
		if outcome.GetError() == nil && outcome.GetResponse() == nil {
			outcome = &pb.Reply{Error: pb.Errorf(pb.Code_CODE_CONFLICT, "access control stays off: on member %s, %v", s.self.Name, objection)}
		}
		reply(outcome)
	}
}
