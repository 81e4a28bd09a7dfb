package task

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/util/wake"
)

const (
	joinTimeout    = 10 * time.Minute
	clusterTimeout = time.Minute
)

// pytorch runs the ranks as "muster run" does: they meet in a round, and their
// store is node 0's proxy. A run has one round, since restarts are the scheduler's.
type pytorch struct{}

func (pytorch) ranks(t *task) []int { return sequence(t.NodeRank*t.perNode(), t.perNode()) }

func (pytorch) ports(*task) map[string]uint32 { return nil }

func (d pytorch) run(ctx context.Context, t *task) error {
	return t.runInRound(ctx, len(d.ranks(t)), func(round *membership.Round, localRank int) process {
		p := t.rankProcess(round.Rank(localRank), round.Env(localRank)...)
		p.defaults = round.DefaultEnv()
		p.env = append(p.env, setting("TORCHELASTIC_RESTART_COUNT", t.attempt()-1))
		return p
	})
}

// runInRound joins the other nodes in a round, and runs the given number of ranks in it.
func (t *task) runInRound(ctx context.Context, count int, rank func(_ *membership.Round, localRank int) process) error {
	cfg := membership.Config{
		Client: t.Client.WithPrefix(keyPrefix), RunID: t.meetingName(),
		MinNodes: len(t.peers), MaxNodes: len(t.peers), NodeMultiple: 1,
		Host: t.name(), Ranks: count, NodeRank: &t.NodeRank,
		// The agent's lease runs out first, so that the scheduler decides who is lost.
		TTL: 2 * t.TTL, JoinTimeout: joinTimeout, ClusterTimeout: clusterTimeout,
		Notify: func(message string) { t.notef("%s", message) }, Proxy: t.Frontends.Proxy,
	}
	if len(t.peers) > 1 {
		var err error
		if cfg.Address, err = netip.ParseAddr(t.address()); err != nil {
			return fmt.Errorf("the address of %s: %w", t.name(), err)
		}
	}
	node := membership.New(cfg)
	t.atEnd(node.Close) // the store stays open while the ranks save their work
	round, err := node.Next(ctx)
	if round == nil {
		return err
	}
	processes := make([]process, count)
	for i := range processes {
		processes[i] = rank(round, i)
	}
	g, err := t.startWork(processes...)
	if err != nil {
		return err
	}
	g.leave = node.Leave

	select {
	case <-ctx.Done():
		round.Fail()
		return nil
	case <-g.Done():
	case <-round.Ended():
	}
	statuses := map[int]int{}
	if g.Succeeded() {
		round.Succeed()
	} else {
		failures := g.Failures()
		for _, f := range failures {
			statuses[round.Rank(f.Index)] = f.Status
		}
		round.Fail(failures...)
	}
	_, err = node.Next(ctx)
	if _, unconfirmed := errors.AsType[*membership.Unconfirmed](err); unconfirmed {
		return nil // the scheduler hears from every node, and the job succeeds only if all have
	}

	// The job's exit code is that of the first task to report a failure.
	if failed, ok := errors.AsType[*membership.JobError](err); ok && len(failed.Failures) > 0 {
		if status, ours := statuses[int(failed.Failures[0].GetRank())]; ours {
			return exitError{err, status}
		}
		wake.After(ctx, blameTimeout)
	}
	return err
}
