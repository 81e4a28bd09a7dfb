// Package fault names the ways to break a testbed cluster, and mends it again.
package fault

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/muster/muster/internal/testbed"
)

// delay is long enough to reorder events, and too short to depose a leader.
const delay = 15 * time.Millisecond

// Fault is one way to break a cluster of three or more. It lasts until Mend.
type Fault struct {
	Name string
	// Outage says that no client can be served while the fault lasts.
	Outage bool

	inject func(scene)
}

// scene is a cluster as a fault finds it.
type scene struct {
	*testbed.Cluster
	leader    *testbed.Member
	followers []*testbed.Member // in random order
}

// minority returns the leader and as many followers as fall short of a quorum.
func (s scene) minority() []*testbed.Member {
	return append([]*testbed.Member{s.leader}, s.followers[:len(s.Members)/2-1]...)
}

// All returns every fault.
func All() []Fault {
	return slices.Concat(
		[]Fault{
			{Name: "kill the leader", inject: func(s scene) { s.leader.Kill() }},
			{Name: "kill a follower", inject: func(s scene) { s.followers[0].Kill() }},
			{Name: "kill all", Outage: true, inject: func(s scene) { s.KillAll() }},
			{Name: "pause the leader", inject: func(s scene) { s.leader.Pause() }},
			{Name: "pause a follower", inject: func(s scene) { s.followers[0].Pause() }},
			{Name: "delay every link", inject: delayAll},
			{Name: "drop the leader's replies to clients", inject: func(s scene) { s.leader.Clients().DropReplies() }},
			{Name: "drop the leader's replies to a follower", inject: func(s scene) { s.followers[0].LinkTo(s.leader).DropReplies() }},
			{Name: "hold the replies to the leader", inject: func(s scene) {
				for _, follower := range s.followers {
					s.leader.LinkTo(follower).HoldReplies()
				}
			}},
		},
		partitions(testbed.Closed),
		partitions(testbed.Silent),
	)
}

func partitions(how testbed.Manner) []Fault {
	faults := []Fault{
		{Name: "isolate the leader", inject: func(s scene) { s.Isolate(how, s.leader) }},
		{Name: "leave the leader in a minority", inject: func(s scene) { s.Isolate(how, s.minority()...) }},
		{Name: "isolate a follower", inject: func(s scene) { s.Isolate(how, s.followers[0]) }},
		{Name: "cut one way, from the leader", inject: func(s scene) {
			for _, follower := range s.followers {
				s.Cut(how, s.leader, follower)
			}
		}},
		{Name: "cut one way, to the leader", inject: func(s scene) {
			for _, follower := range s.followers {
				s.Cut(how, follower, s.leader)
			}
		}},
		{Name: "bridge two halves", inject: func(s scene) {
			s.Partition(how, s.minority(), s.followers[len(s.Members)/2:])
		}},
	}
	for i := range faults {
		faults[i].Name += fmt.Sprintf(" (%s)", how)
	}
	return faults
}

func delayAll(s scene) {
	for _, m := range s.Members {
		m.Clients().Delay(delay)
		for _, other := range s.Others(m) {
			m.LinkTo(other).Delay(delay)
		}
	}
}

// Inject waits for a leader and then breaks the cluster. random picks the
// followers involved.
func (f Fault) Inject(ctx context.Context, cluster *testbed.Cluster, random *rand.Rand) error {
	leader, err := cluster.Leader(ctx)
	if err != nil {
		return fmt.Errorf("%s: %w", f.Name, err)
	}
	followers := cluster.Others(leader)
	random.Shuffle(len(followers), func(i, j int) { followers[i], followers[j] = followers[j], followers[i] })
	f.inject(scene{cluster, leader, followers})
	return nil
}

// Mend undoes every fault, and waits until all members serve.
func Mend(ctx context.Context, cluster *testbed.Cluster) error {
	cluster.Heal()
	for _, m := range cluster.Members {
		m.Resume()
	}
	if err := cluster.Restart(); err != nil {
		return err
	}
	return cluster.WaitHealthy(ctx)
}
