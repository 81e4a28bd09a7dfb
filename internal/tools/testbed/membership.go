package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Remove takes a member out of the cluster and, if it is running, requires that
// it then stops by itself. It stays in Members, to Rejoin or to be forgotten.
func (c *Cluster) Remove(ctx context.Context, m *Member) error {
	m.ExpectExit()
	remove := ops.ChangeMembers(&pb.MemberChange{Kind: pb.MemberChange_KIND_REMOVE, Id: m.ID()})
	if _, err := c.ask(ctx, m, remove); err != nil {
		return fmt.Errorf("remove %s: %w", m, err)
	}
	if !m.Running() {
		return nil
	}
	return m.AwaitRefusal(ctx, fmt.Sprintf("(%016x) was removed", m.ID()))
}

// ExpectExit says that the member's process will end by itself, and that this is no crash. It returns that process.
func (m *Member) ExpectExit() *Process { return m.signalToExit(0) }

// RestartRefused is Restart for a member that must then stop with this text in its log.
func (m *Member) RestartRefused(ctx context.Context, words string) error {
	if err := m.Restart(); err != nil {
		return err
	}
	m.mu.Lock()
	m.exitExpected = true
	m.mu.Unlock()
	return m.AwaitRefusal(ctx, words)
}

// AwaitRefusal waits for the member's process to end with this text in the last line of its log.
func (m *Member) AwaitRefusal(ctx context.Context, words string) error {
	status, err := m.Process().Wait(ctx)
	log := strings.TrimSpace(m.Log())
	if last := log[strings.LastIndex(log, "\n")+1:]; err != nil || status == 0 || !strings.Contains(last, words) {
		return errors.Join(err, fmt.Errorf("%s did not stop with %q:\n%s", m, words, m.LogTail()))
	}
	return nil
}

// Rejoin adds a member that is not in the cluster, starts it on an empty
// directory, and waits until it votes.
func (c *Cluster) Rejoin(ctx context.Context, m *Member) error {
	change := ops.NewMember(m.Name, []string{"http://" + m.PeerAddr}, false)
	if _, err := c.ask(ctx, m, ops.ChangeMembers(change)); err != nil {
		return fmt.Errorf("add %s: %w", m, err)
	}
	m.id.Store(change.GetId())
	if err := errors.Join(os.RemoveAll(m.DataDir), m.Join()); err != nil {
		return err
	}
	return poll(ctx, func() error {
		if err := m.crashes(); err != nil {
			return finalError{err}
		}
		list, err := c.ask(ctx, m, ops.ListMembers())
		if err == nil && ops.FindMember(list.GetMembers(), change.GetId()).GetLearner() {
			err = fmt.Errorf("%s is still a learner", m)
		}
		return err
	})
}

// Join is Restart for a member that was added, from now on.
func (m *Member) Join() error {
	m.joined = true
	return m.Restart()
}

// NewMember appends one to Members, on loopback, that is neither added nor started.
func (c *Cluster) NewMember() (*Member, error) { return c.newMember(nil) }

// Forget drops a member from Members, and frees its ports.
func (c *Cluster) Forget(m *Member) error {
	m.Kill()
	m.unwire()
	c.Members = c.Others(m)
	return m.crashes()
}

// ask sends a request about a member to each of the others in turn, until it succeeds.
func (c *Cluster) ask(ctx context.Context, about *Member, req *pb.Request) (list *pb.MemberList, err error) {
	turn := 0
	err = poll(ctx, func() error {
		others := slices.DeleteFunc(c.Others(about), func(m *Member) bool { return !m.expectedToServe() })
		if turn++; len(others) == 0 {
			return finalError{errors.New("no other member is running")}
		}
		ctx, cancel := context.WithTimeout(ctx, statusTimeout)
		defer cancel()
		response, err := others[turn%len(others)].Ask(ctx, req)
		list = response.GetMembers()
		return err
	})
	return list, err
}
