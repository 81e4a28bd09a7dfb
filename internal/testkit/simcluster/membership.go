package simcluster

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/member"
)

// Remove takes a member out of the cluster, after which it may stop by itself. It stays in Members.
func (c *Cluster) Remove(ctx context.Context, m *Member) error {
	m.removed.Store(true)
	removal := ops.ChangeMembers(&pb.MemberChange{Kind: pb.MemberChange_KIND_REMOVE, Id: m.ID()})
	if err := c.askOthers(ctx, m, removal, nil); err != nil {
		return fmt.Errorf("remove %s: %w", m, err)
	}
	return nil
}

// Join adds a member that is not in the cluster, starts it on an empty directory, and waits until it votes.
func (c *Cluster) Join(ctx context.Context, m *Member) error {
	change := ops.NewMember(m.Name, member.URLs([]string{m.PeerAddr}), false)
	if err := c.askOthers(ctx, m, ops.ChangeMembers(change), nil); err != nil {
		return fmt.Errorf("add %s: %w", m, err)
	}
	if err := m.startEmpty(change.GetId()); err != nil {
		return err
	}
	return c.askOthers(ctx, m, ops.ListMembers(), func(list *pb.MemberList) error {
		if listed := ops.FindMember(list.GetMembers(), change.GetId()); listed == nil || listed.GetLearner() {
			return fmt.Errorf("%s does not vote yet", m)
		}
		return nil
	})
}

func (m *Member) startEmpty(id uint64) error {
	m.lifecycle.Lock()
	defer m.lifecycle.Unlock()
	m.kill()
	if err := os.RemoveAll(m.dataDir()); err != nil {
		return err
	}
	m.joined = true
	m.id.Store(id)
	m.removed.Store(false)
	m.start()
	return nil
}

// askOthers puts a request about a member to the others in turn, until one grants it and check, if any, passes.
func (c *Cluster) askOthers(ctx context.Context, about *Member, req *pb.Request,
	check func(*pb.MemberList) error,
) error {
	const attemptTimeout = 3 * time.Second
	others, turn := c.Others(about), 0
	return poll(ctx, func() error {
		ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		turn++
		response, err := others[turn%len(others)].Ask(ctx, req)
		if err == nil && check != nil {
			err = check(response.GetMembers())
		}
		return err
	})
}
