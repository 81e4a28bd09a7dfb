package server

import pb "github.com/muster/muster/proto/muster/v1"

// AuthEnabled reports whether access control is on, as far as this member has applied the log.
func (s *Server) AuthEnabled() bool { return s.machine.AuthEnabled() }

// vetoEnabling refuses a request that would turn access control on against CanEnableAuth.
func (s *Server) vetoEnabling(req *pb.Request) *pb.Error {
	if req.GetAuthCommand().GetAction() != pb.AuthCommand_ACTION_ENABLE || s.config.CanEnableAuth == nil {
		return nil
	}
	if objection := s.config.CanEnableAuth(); objection != nil {
		return pb.Errorf(pb.Code_CODE_CONFLICT, "access control stays off: on member %s, %v", s.self.Name, objection)
	}
	return nil
}
