package agent

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/agent/task"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

var (
	errNodeLost   = errors.New("the cluster has given this node up for lost")
	errUnassigned = errors.New("the job is no longer assigned to this node")
)

// session is one registration of the agent, which lasts as long as its lease. It is unrelated to a client's session.
type session struct {
	*agent
	lease    client.LeaseID
	keeper   *client.Keeper
	assigned *pb.TaskAssignments
	// known has each attempt for as long as it is assigned or has processes, so that none starts twice.
	known map[attemptID]*attempt
	// uploadPending is raised when a copy to storage is left unfinished. faulty is raised when the work directory needs
	// a probe.
	uploadPending, faulty wake.Signal

	faultMu sync.Mutex
	// registered is the node as the cluster has it.
	registered *pb.NodeSpec
	// roomNeeded has the bytes that attempts could not fit in the work directory.
	roomNeeded map[*attempt]int64
}

type attemptID struct {
	serial uint64
	number uint32
}

func idOf(assignment *pb.TaskAssignment) attemptID {
	return attemptID{assignment.GetJob().GetSerial(), assignment.GetJob().GetStatus().GetAttempt()}
}

func (a *agent) register(ctx context.Context) (*session, error) {
	lease, err := a.Client.Grant(ctx, a.TTL)
	if err != nil {
		return nil, err
	}
	// The lease must outlast ctx: it is all that keeps the GPUs taken while the tasks stop.
	s := &session{
		agent: a, lease: lease, keeper: a.Client.KeepAlive(context.WithoutCancel(ctx), lease),
		known: map[attemptID]*attempt{}, uploadPending: wake.NewSignal(), faulty: wake.NewSignal(),
		roomNeeded: map[*attempt]int64{},
	}
	s.registered, _ = a.describe(ctx, "") // awaitUpgrade asks again
	if s.assigned, err = agentcalls.RegisterNode(ctx, a.Client, s.registered, lease); err != nil {
		s.revoke(ctx)
		return nil, fmt.Errorf("register node %q: %w", a.Name, err)
	}
	a.latestLease.Store(int64(lease))
	a.Logger.Info("registered", "node", a.Name, "address", a.node.GetAddress(), "gpus", len(a.GPUs),
		"work-dir", a.dir.path)
	if a.Registered != nil {
		a.Registered()
	}
	return s, nil
}

func (s *session) revoke(ctx context.Context) {
	s.keeper.Stop()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), goodbyeTimeout)
	defer cancel()
	_ = s.Client.Revoke(ctx, s.lease) // or else it expires
}

// run follows the node's assignments until ctx ends or the cluster says that the node is lost. Losing contact with the
// cluster changes nothing. run returns when no process is left.
func (s *session) run(ctx context.Context) {
	defer s.revoke(ctx)
	var background sync.WaitGroup
	defer background.Wait()
	lasting, end := context.WithCancel(ctx)
	defer end()
	background.Go(func() { s.maintain(lasting, ctx) })
	background.Go(func() { s.watchHealth(lasting) })
	background.Go(func() { s.awaitUpgrade(lasting) })
	for ctx.Err() == nil {
		s.reconcile(ctx)
		if !s.awaitAssignments(ctx) {
			return
		}
	}
	s.leave(ctx, &background)
}

// awaitAssignments tries once to get the next assignments. If the node is lost instead, it kills the attempts, with no
// grace period, since their jobs may be running elsewhere by now.
func (s *session) awaitAssignments(ctx context.Context) (stillRegistered bool) {
	assigned, err := agentcalls.AwaitAssignments(ctx, s.Client, s.Name, s.lease, s.assigned.GetVersion())
	switch {
	case err == nil:
		s.assigned = assigned
	// The keeper also ends when the agent's token expires, which does not mean that the node is lost.
	case errors.Is(err, client.ErrFenced), errors.Is(s.keeper.Err(), client.ErrLeaseNotFound):
		s.Logger.Warn("the cluster has given this node up for lost; killing its jobs", "error", err)
		for _, at := range s.known {
			at.kill(errNodeLost)
		}
		s.awaitGone()
		return false
	case ctx.Err() == nil:
		s.Logger.Warn("could not read the node's assignments; trying again", "error", err)
		wake.After(ctx, retryPause)
	}
	return true
}

// leave stops the attempts with their grace periods, which the cluster can still cut short. It then waits for their
// last copies, since ending the lease restarts their jobs elsewhere from storage.
func (s *session) leave(ctx context.Context, background *sync.WaitGroup) {
	ctx, allGone := context.WithCancel(context.WithoutCancel(ctx))
	var listening sync.WaitGroup
	defer listening.Wait()
	defer allGone()
	for _, at := range s.known {
		at.stop(task.ErrLeaving)
	}
	listening.Go(func() { s.setFault(ctx, leavingFault) }) // so that no job is placed here meanwhile
	listening.Go(func() {
		for ctx.Err() == nil && s.awaitAssignments(ctx) {
			for _, assignment := range s.assigned.GetAssignments() {
				if at, begun := s.known[idOf(assignment)]; begun {
					at.follow(assignment)
				}
			}
		}
	})
	s.awaitGone()
	background.Wait() // they start copies too
	s.attempts.Wait()
}

func (s *session) awaitGone() {
	for _, at := range s.known {
		<-at.gone
	}
}

// reconcile brings the attempts in line with the assignments. It does not block.
func (s *session) reconcile(ctx context.Context) {
	listed := map[attemptID]bool{}
	for _, assignment := range s.assigned.GetAssignments() {
		id := idOf(assignment)
		listed[id] = true
		at, begun := s.known[id]
		if !begun {
			at = newAttempt(ctx, s, assignment, id.number)
			s.known[id] = at
		}
		at.follow(assignment)
		if !begun {
			s.attempts.Go(func() { at.run(ctx) })
		}
	}
	for id, at := range s.known {
		switch {
		case listed[id]:
		case wake.Closed(at.gone):
			delete(s.known, id)
		default:
			at.kill(errUnassigned)
		}
	}
}
