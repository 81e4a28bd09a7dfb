package fsm

import (
	"slices"

	"github.com/muster/muster/fsm/internal/access"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Guard enforces a caller's permissions for the whole duration of a read, wait or watch. If a check passes after the
// state was read, the caller may see what was read. While permissions are unchanged, or authentication is off, a check
// is one atomic load. A Guard is not safe for concurrent use.
type Guard struct {
	machine   *Machine
	principal *logpb.Principal
	req       *pb.Request
	// caller passed the last check, which ran at this version of the access table.
	caller  access.Caller
	version uint64
}

// Guard returns a guard for a valid request that is not a write.
func (m *Machine) Guard(principal *logpb.Principal, req *pb.Request) Guard {
	return Guard{machine: m, principal: principal, req: req}
}

// Check returns an error if the caller may not make the request now.
func (g *Guard) Check() *pb.Error {
	if g.machine.accessVersion.Load() == g.version {
		return nil
	}
	return g.check(nil)
}

// Release is the final check before a response is sent. It removes what the caller may not see.
func (g *Guard) Release(response *pb.Response) *pb.Error {
	if !g.machine.AuthEnabled() || g.req.GetTxn() != nil {
		return g.Check()
	}
	if list := response.GetLeases(); list != nil {
		return g.releaseLeases(list)
	}
	return g.check(response)
}

// releaseLeases filters the list in chunks, so that Apply can run in between.
func (g *Guard) releaseLeases(list *pb.LeaseList) *pb.Error {
	const chunkSize = 1024
	all := list.GetLeases()
	list.Leases = nil
	for some := range slices.Chunk(all, chunkSize) {
		part := &pb.LeaseList{Leases: some}
		if err := g.check(&pb.Response{Leases: part}); err != nil {
			return err
		}
		list.Leases = append(list.Leases, part.GetLeases()...)
	}
	return g.Check()
}

func (g *Guard) check(response *pb.Response) *pb.Error {
	if q := g.req.GetAuthQuery(); q != nil && q.GetQuery() == nil && g.req.GetFence() == nil {
		return nil // anyone may ask whether authentication is on, but not how a round ended
	}
	g.machine.mu.RLock()
	defer g.machine.mu.RUnlock()
	s := g.machine.state
	who, err := s.access.Reidentify(g.principal, g.caller)
	if err != nil {
		return err
	}
	who = confined(who, g.req)
	if err := s.authorize(who, g.req); err != nil {
		return err
	}
	g.caller, g.version = who, s.access.Version()
	if response == nil {
		return nil
	}
	return s.filterResponse(who, g.req, response)
}

func confined(who access.Caller, req *pb.Request) access.Caller {
	if req.GetConfined() {
		return who.Confine(req.GetPrefix())
	}
	return who
}
