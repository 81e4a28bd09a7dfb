package fsm

import (
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// AuthEnabled reports whether authentication is on. It takes no lock.
func (m *Machine) AuthEnabled() bool { return m.accessVersion.Load() != 0 }

// Knows reports whether a principal would be authenticated.
func (m *Machine) Knows(principal *logpb.Principal) bool {
	m.mu.RLock()
	defer m.mu.RUnlock()
	_, err := m.state.access.Identify(principal)
	return err == nil
}

// Password returns a user's password hash and the revision that set it. The hash is empty if there is none.
func (m *Machine) Password(user string) (hash []byte, revision uint64) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.state.access.Password(user)
}

// applyCommand authenticates a call's sender and applies the call. An unauthenticated write still uses up its sequence
// number, so that it does not block other callers who share the session. The exception is a sender that can log in
// again and retry.
func (s *state) applyCommand(command *logpb.Command) *pb.Reply {
	principal, call := command.GetPrincipal(), command.GetCall()
	s.caller, s.authErr = s.access.Identify(principal)
	switch {
	case s.authErr != nil &&
		(principal.GetRenewable() || call.GetSession() == nil || call.GetKind() == pb.Call_KIND_OPEN_SESSION):
		return &pb.Reply{Error: s.authErr}
	case s.authErr == nil && principal.GetWithheld():
		return &pb.Reply{Error: pb.Errorf(pb.Code_CODE_RETRY, "the member did not yet know the caller")}
	}
	s.caller = confined(s.caller, call.GetRequest())
	return s.applyCall(call, command.GetSessionSecret())
}
