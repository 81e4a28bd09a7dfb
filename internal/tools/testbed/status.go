package testbed

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// statusTimeout is how long one silent member can hold up a survey.
const statusTimeout = 3 * time.Second

// Status asks the member how it sees the cluster.
func (m *Member) Status(ctx context.Context) (*pb.Status, error) { return m.status(ctx, false) }

func (m *Member) status(ctx context.Context, hash bool) (*pb.Status, error) {
	ask := m.nativeStatus
	if m.cluster.config.Etcd {
		ask = m.etcdStatus
	}
	status, err := ask(ctx, hash)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", m, err)
	}
	m.id.Store(status.GetMemberId())
	return status, nil
}

func (m *Member) nativeStatus(ctx context.Context, hash bool) (*pb.Status, error) {
	response, err := m.Ask(ctx, ops.Status(&pb.GetStatus{Hash: hash}))
	return response.GetStatus(), err
}

// Leader waits until a majority of the cluster follows one member that can
// serve, and returns it. If members are given, only they are asked and only
// they count, which is how to await the successor of a leader just cut off.
func (c *Cluster) Leader(ctx context.Context, among ...*Member) (*Member, error) {
	var leader *Member
	err := c.await(ctx, among, false, func(s survey) error {
		if leader = s.leader(len(c.Members)/2 + 1); leader == nil {
			return fmt.Errorf("no leader has a majority: %s", s)
		}
		return nil
	})
	return leader, err
}

// WaitHealthy waits until the given members can serve, under one leader among
// them. With none given, it means all that were not killed or paused.
func (c *Cluster) WaitHealthy(ctx context.Context, members ...*Member) error {
	return c.await(ctx, members, false, func(s survey) error {
		if s.leader(len(s)) == nil {
			return fmt.Errorf("not every member serves: %s", s)
		}
		return nil
	})
}

// WaitConverged waits until the members that were not killed or paused have
// applied all that is committed, stand at one index, and have the same state
// there. Different states at one index fail at once.
func (c *Cluster) WaitConverged(ctx context.Context) error {
	return c.await(ctx, nil, true, survey.converged)
}

func (s survey) converged() error {
	level := s.leader(len(s)) != nil
	for _, a := range s {
		for _, b := range s {
			switch {
			case a.err != nil || b.err != nil || a.GetAppliedIndex() != b.GetAppliedIndex():
				level = false
			case a.GetStateHash() != b.GetStateHash():
				return finalError{fmt.Errorf("%s and %s have diverged: at index %d their states hash to %x and %x",
					a.member, b.member, a.GetAppliedIndex(), a.GetStateHash(), b.GetStateHash())}
			case a.GetCommitIndex() != b.GetCommitIndex():
				level = false
			}
		}
	}
	if !level {
		return fmt.Errorf("the members are not at the same index: %s", s)
	}
	return nil
}

// await surveys members until check passes. A crash ends the wait.
func (c *Cluster) await(ctx context.Context, members []*Member, hash bool, check func(survey) error) error {
	return poll(ctx, func() error {
		if err := c.Crashes(); err != nil {
			return finalError{err}
		}
		asked := members
		if len(asked) == 0 {
			asked = slices.DeleteFunc(slices.Clone(c.Members), func(m *Member) bool { return !m.expectedToServe() })
		}
		if len(asked) == 0 {
			return errors.New("no member is running")
		}
		return check(askAll(ctx, asked, hash))
	})
}

type survey []answer

type answer struct {
	*pb.Status
	member *Member
	err    error
}

func askAll(ctx context.Context, members []*Member, hash bool) survey {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	s := make(survey, len(members))
	var asking sync.WaitGroup
	for i, m := range members {
		asking.Go(func() {
			status, err := m.status(ctx, hash)
			s[i] = answer{status, m, err}
		})
	}
	asking.Wait()
	return s
}

// leader returns the member under which at least quorum can serve, itself included.
func (s survey) leader(quorum int) *Member {
	for _, candidate := range s {
		followers := 0
		for _, a := range s {
			if a.follows(candidate) {
				followers++
			}
		}
		if candidate.follows(candidate) && followers >= quorum {
			return candidate.member
		}
	}
	return nil
}

func (a answer) follows(leader answer) bool {
	return a.err == nil && a.GetTrouble() == "" && a.GetLeaderId() == leader.GetMemberId() &&
		a.GetTerm() == leader.GetTerm()
}

func (a answer) String() string {
	if a.err != nil {
		return fmt.Sprintf("(%v)", a.err)
	}
	return fmt.Sprintf("(%s: id %x, leader %x, term %d, committed %d, applied %d, trouble %q)", a.member,
		a.GetMemberId(), a.GetLeaderId(), a.GetTerm(), a.GetCommitIndex(), a.GetAppliedIndex(), a.GetTrouble())
}
