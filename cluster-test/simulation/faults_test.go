package simulation

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/internal/testkit/simnet"
	"github.com/muster/muster/internal/tools/testbed/diskfault"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// maxClientFault bounds the faults that keep clients from a member that goes on serving.
// A holder that can reach no such member for its whole TTL loses its lease, and rightly.
const maxClientFault = time.Second

// fault breaks the cluster, waits until its time is over, and undoes what it did. Others act meanwhile.
type fault struct {
	name      string
	play      func(*scene) error
	maxLength time.Duration
}

func faultNamed(name string) fault {
	return faults[slices.IndexFunc(faults, func(f fault) bool { return f.name == name })]
}

// scene is the cluster as a fault finds it.
type scene struct {
	*simcluster.Cluster
	random *rand.Rand
	// lasting ends with the fault's time.
	lasting context.Context
	// leader is a random member if none leads. followers are the others, in random order.
	leader    *simcluster.Member
	followers members
	// victim is the leader half of the time.
	victim *simcluster.Member
	// replacing lets one member be replaced at a time, as an operator would have it.
	replacing wake.Lock
}

type members = []*simcluster.Member

func newScene(t *testing.T, c *simcluster.Cluster, random *rand.Rand, length time.Duration) *scene {
	lasting, cancel := context.WithTimeout(t.Context(), length)
	t.Cleanup(cancel)
	s := &scene{Cluster: c, random: random, lasting: lasting}
	s.leader = cmp.Or(c.CurrentLeader(), pick(random, c.Members...))
	s.followers = c.Others(s.leader)
	random.Shuffle(len(s.followers), func(i, j int) { s.followers[i], s.followers[j] = s.followers[j], s.followers[i] })
	s.victim = pick(random, s.leader, s.followers[0])
	return s
}

// until waits out the fault's time, and then repairs it.
func (s *scene) until(repairs ...func()) error {
	<-s.lasting.Done()
	for _, repair := range repairs {
		repair()
	}
	return nil
}

func (s *scene) breakLinks(faults ...simnet.Fault) error { return s.until(s.Network.Break(faults...)) }

// breakVictimsLinks applies a fault to the connections that the victim dials, and to those that it accepts.
func (s *scene) breakVictimsLinks(f simnet.Fault) error {
	dialled, accepted := f, f
	dialled.From, accepted.To = s.victim.Name, s.victim.Name
	return s.breakLinks(dialled, accepted)
}

func (s *scene) manner() simcluster.Manner {
	return pick(s.random, simcluster.Closed, simcluster.Silent)
}

// minority returns the leader and as many followers as fall short of a quorum.
func (s *scene) minority() members {
	return append(members{s.leader}, s.followers[:len(s.Members)/2-1]...)
}

func (s *scene) majority() members { return append(s.minority(), s.followers[len(s.followers)-1]) }

// restartLater waits out the fault's time, and starts those of the members that no other fault has started.
func (s *scene) restartLater(stopped ...*simcluster.Member) error {
	<-s.lasting.Done()
	for _, m := range stopped {
		if !m.Running() {
			m.Restart()
		}
	}
	return nil
}

func (s *scene) kill(victims ...*simcluster.Member) error {
	for _, m := range victims {
		m.Kill()
	}
	return s.restartLater(victims...)
}

// cutPower also keeps the others from seeing the victims' connections close.
func (s *scene) cutPower(victims ...*simcluster.Member) error {
	for _, m := range victims {
		defer m.Unplug()()
	}
	s.CutPower(pick(s.random, diskfault.LoseUnsynced, diskfault.TearUnsynced), victims...)
	return s.restartLater(victims...)
}

func (s *scene) freeze(victims ...*simcluster.Member) error {
	for _, m := range victims {
		defer m.Freeze()()
	}
	return s.until()
}

// killInstalling leaves a follower behind, so that it may be sent a snapshot, and kills it at that point.
func (s *scene) killInstalling(point diskfault.Order) error {
	m := s.followers[0]
	_ = s.until(s.Isolate(simcluster.Closed, m))
	ctx, cancel := context.WithTimeout(s.Context(), time.Second)
	defer cancel()
	m.KillAt(ctx, point)
	return s.restartLater(m)
}

// replace removes a member, and adds it again at the same address with an empty disk. Neither can be
// done without a quorum, so this may outlast the other faults.
func (s *scene) replace(m *simcluster.Member) error {
	s.replacing.Lock()
	defer s.replacing.Unlock()
	if err := s.Remove(s.Context(), m); err != nil {
		return err
	}
	<-s.lasting.Done()
	return s.Join(s.Context(), m)
}

var faults = []fault{
	{name: "kill", play: func(s *scene) error { return s.kill(s.victim) }},
	{name: "kill-leader", play: func(s *scene) error { return s.kill(s.leader) }},
	{name: "kill-majority", play: func(s *scene) error { return s.kill(s.majority()...) }},
	{name: "stop", play: func(s *scene) error {
		_ = s.victim.Terminate(s.lasting) // One that takes too long is killed.
		return s.until(s.victim.Restart)
	}},
	{name: "power-cut", play: func(s *scene) error { return s.cutPower(s.victim) }},
	{name: "power-cut-all", play: func(s *scene) error { return s.cutPower(s.Members...) }},
	{name: "freeze", play: func(s *scene) error { return s.freeze(s.victim) }},
	{name: "freeze-followers", play: func(s *scene) error { return s.freeze(s.followers...) }},

	{name: "isolate", play: func(s *scene) error { return s.until(s.Isolate(s.manner(), s.victim)) }},
	{name: "isolate-leader-silently", play: func(s *scene) error {
		return s.until(s.Isolate(simcluster.Silent, s.leader))
	}},
	{name: "isolate-minority", play: func(s *scene) error { return s.until(s.Isolate(s.manner(), s.minority()...)) }},
	{name: "bridge", play: func(s *scene) error {
		return s.until(s.Partition(s.manner(), s.minority(), s.followers[len(s.Members)/2:]))
	}},
	{name: "cut-from", play: func(s *scene) error {
		return s.breakLinks(simcluster.Cut(s.manner(), members{s.victim}, s.Others(s.victim))...)
	}},
	{name: "cut-to", play: func(s *scene) error {
		return s.breakLinks(simcluster.Cut(s.manner(), s.Others(s.victim), members{s.victim})...)
	}},
	{name: "cut-to-leader-silently", play: func(s *scene) error {
		return s.breakLinks(simcluster.Cut(simcluster.Silent, s.followers, members{s.leader})...)
	}},
	{name: "reset-connections", maxLength: time.Millisecond, play: func(s *scene) error {
		return s.breakVictimsLinks(simnet.Fault{Refuse: true})
	}},
	{name: "delay", play: func(s *scene) error {
		return s.breakVictimsLinks(simnet.Fault{Delay: between(s.random, time.Millisecond, 80*time.Millisecond)})
	}},
	{name: "hold-replies-to-leader", play: func(s *scene) error {
		return s.breakLinks(simnet.Fault{From: s.leader.Name, HoldReplies: true})
	}},
	{name: "drop-replies-to-follower", play: func(s *scene) error {
		return s.breakLinks(simnet.Fault{From: s.followers[0].Name, To: s.leader.Name, DropReplies: true})
	}},
	{name: "drop-replies-to-clients", maxLength: maxClientFault, play: func(s *scene) error {
		return s.breakLinks(simnet.Fault{From: simcluster.ClientHost, To: s.victim.Name, DropReplies: true})
	}},
	{name: "hold-clients-requests", maxLength: maxClientFault, play: func(s *scene) error {
		return s.breakLinks(simnet.Fault{From: simcluster.ClientHost, To: s.victim.Name, HoldRequests: true})
	}},

	{name: "stall-disk", play: func(s *scene) error { return s.until(s.victim.StallDisk()) }},
	{name: "fill-disk", play: func(s *scene) error {
		s.victim.Disk(diskfault.Fill)
		return s.until(s.victim.Restart)
	}},
	{name: "kill-saving-snapshot", play: func(s *scene) error {
		s.victim.KillAt(s.lasting, diskfault.HaltSaving)
		return s.restartLater(s.victim)
	}},
	{name: "kill-installing-snapshot", play: func(s *scene) error {
		return s.killInstalling(diskfault.HaltInstalling)
	}},
	{name: "kill-after-install", play: func(s *scene) error { return s.killInstalling(diskfault.HaltInstalled) }},

	{name: "transfer-leadership", play: func(s *scene) error {
		transfer := &pb.MemberChange{Kind: pb.MemberChange_KIND_MOVE_LEADER, Id: s.followers[0].ID()}
		_, _ = s.victim.Ask(s.lasting, ops.ChangeMembers(transfer)) // Under other faults it may well be refused.
		return nil
	}},
	{name: "replace-leader", play: func(s *scene) error { return s.replace(s.leader) }},
	{name: "replace-follower", play: func(s *scene) error { return s.replace(s.followers[0]) }},
}
