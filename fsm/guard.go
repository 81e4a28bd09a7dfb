package fsm

import (
	"slices"

	"github.com/muster/muster/fsm/internal/access"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Guard holds a read, wait or watch to its caller's permissions for as long as
// it lasts. A check that passes after the state was read vouches for what was
// read. While nothing changes, or authentication is off, a check is one atomic load.
// A Guard is for one goroutine at a time.
type Guard struct {
	machine   *Machine
	principal *logpb.Principal
	req       *pb.Request
	// caller passed the last check, at this version of the access table.
	caller  access.Caller
	version uint64
}

// Guard returns the guard of a valid request that is not a write.
func (m *Machine) Guard(principal *logpb.Principal, req *pb.Request) Guard {
	return Guard{machine: m, principal: principal, req: req}
}

// Check returns why the caller may not make the request now, or nil.
func (g *Guard) Check() *pb.Error {
	if g.machine.accessVersion.Load() == g.version {
		return nil
	}
	return g.check(nil)
}

// Release is the last check. It takes out of the response what the caller may not see.
func (g *Guard) Release(response *pb.Response) *pb.Error {
	if !g.machine.AuthEnabled() || g.req.GetTxn() != nil {
		return g.Check()
	}
	if list := response.GetLeases(); list != nil {
		return g.releaseLeases(list)
	}
	return g.check(response)
}

// releaseLeases screens a few at a time, so that Apply can run in between.
func (g *Guard) releaseLeases(list *pb.LeaseList) *pb.Error {
	const few = 1024
	all := list.GetLeases()
	list.Leases = nil
	for some := range slices.Chunk(all, few) {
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
	return s.screen(who, g.req, response)
}

func confined(who access.Caller, req *pb.Request) access.Caller {
	if req.GetConfined() {
		return who.Confine(req.GetPrefix())
	}
	return who
}
