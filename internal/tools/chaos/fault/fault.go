// Package fault is the catalogue of faults that can be injected into a testbed cluster, and undone again.
//
// To add a fault, add a row to one of the lists that All joins. Schedules, the command's help and the tests all use
// All.
package fault

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/lists"
)

// Fault is one way to break a cluster of three or more members. It lasts until Repair undoes it.
type Fault struct {
	Name  string
	About string
	// Outage is set if no client can be served while the fault lasts.
	Outage bool
	// Disk faults act inside muster's own process, so they cannot be injected into another server.
	Disk bool
	// Membership faults use muster's own API.
	Membership bool

	inject func(*faultEnv) error
}

// MusterOnly reports whether the fault can be injected only into muster.
func (f Fault) MusterOnly() bool { return f.Disk || f.Membership }

func All() []Fault {
	return slices.Concat(
		processFaults,
		diskFaults,
		membershipFaults,
		linkFaults,
		partitions(testbed.Closed),
		partitions(testbed.Silent),
	)
}

func Named(name string) (Fault, bool) {
	all := All()
	if i := slices.IndexFunc(all, func(f Fault) bool { return f.Name == name }); i >= 0 {
		return all[i], true
	}
	return Fault{}, false
}

// faultEnv is the healthy cluster that a fault is injected into.
type faultEnv struct {
	*testbed.Cluster
	ctx       context.Context
	random    *rand.Rand
	leader    *testbed.Member
	followers []*testbed.Member // in random order

	victims []*testbed.Member
	// undo is what Repair must do before it heals links, resumes and restarts.
	undo []func() error
}

func (s *faultEnv) hit(members ...*testbed.Member) []*testbed.Member {
	s.victims = append(s.victims, members...)
	return members
}

func (s *faultEnv) hitLeader() *testbed.Member   { return s.hit(s.leader)[0] }
func (s *faultEnv) hitFollower() *testbed.Member { return s.hit(s.followers[0])[0] }

// minority returns the leader and as many followers as possible without forming a quorum.
func (s *faultEnv) minority() []*testbed.Member {
	return append([]*testbed.Member{s.leader}, s.followers[:len(s.Members)/2-1]...)
}

func always(inject func(*faultEnv)) func(*faultEnv) error {
	return func(s *faultEnv) error {
		inject(s)
		return nil
	}
}

type Injected struct{ env *faultEnv }

// Inject waits for a leader and then breaks the cluster. random picks the followers involved.
func (f Fault) Inject(ctx context.Context, cluster *testbed.Cluster, random *rand.Rand) (Injected, error) {
	leader, err := cluster.Leader(ctx)
	if err != nil {
		return Injected{}, fmt.Errorf("%s: %w", f.Name, err)
	}
	followers := cluster.Others(leader)
	random.Shuffle(len(followers), func(i, j int) { followers[i], followers[j] = followers[j], followers[i] })
	s := &faultEnv{Cluster: cluster, ctx: ctx, random: random, leader: leader, followers: followers}
	if err := f.inject(s); err != nil {
		return Injected{}, fmt.Errorf("%s: %w", f.Name, err)
	}
	return Injected{s}, nil
}

func (i Injected) Victims() []string {
	names := lists.Map(i.env.victims, (*testbed.Member).String)
	slices.Sort(names)
	return slices.Compact(names)
}

// Repair undoes the fault, and waits until all members serve.
func (i Injected) Repair(ctx context.Context) error {
	s := i.env
	s.ctx = ctx
	for _, undo := range s.undo {
		if err := undo(); err != nil {
			return err
		}
	}
	s.Heal()
	for _, m := range s.Members {
		m.Resume()
	}
	if err := s.Restart(); err != nil {
		return err
	}
	return s.WaitHealthy(ctx)
}
