package fault

import (
	"time"

	"github.com/muster/muster/internal/tools/testbed"
)

// delay is long enough to reorder events, and too short to depose a leader.
const delay = 15 * time.Millisecond

var linkFaults = []Fault{
	{Name: "delay", About: "delay every link by " + delay.String() + " each way", inject: always(func(s *faultEnv) {
		for _, m := range s.hit(s.Members...) {
			m.Clients().Delay(delay)
			for _, other := range s.Others(m) {
				m.LinkTo(other).Delay(delay)
			}
		}
	})},
	{Name: "black-hole-leader", About: "let nothing reach or leave the leader, not even its clients",
		inject: always(func(s *faultEnv) {
			s.Isolate(testbed.Silent, s.hitLeader())
			s.leader.Clients().BlackHole()
		})},
	{Name: "drop-client-replies", About: "let the leader commit, and drop its replies to clients",
		inject: always(func(s *faultEnv) { s.hitLeader().Clients().DropReplies() })},
	{Name: "drop-peer-replies", About: "drop the leader's replies to a follower", inject: always(func(s *faultEnv) {
		s.hitFollower().LinkTo(s.leader).DropReplies()
	})},
	{Name: "hold-peer-replies", About: "hold back the replies to the leader, and deliver them late",
		inject: always(func(s *faultEnv) {
			for _, follower := range s.followers {
				s.hitLeader().LinkTo(follower).HoldReplies()
			}
		})},
}

func partitions(how testbed.Manner) []Fault {
	faults := []Fault{
		{Name: "isolate-leader", About: "cut the leader off", inject: always(func(s *faultEnv) {
			s.Isolate(how, s.hitLeader())
		})},
		{Name: "isolate-minority", About: "leave the leader in the largest minority", inject: always(func(s *faultEnv) {
			s.Isolate(how, s.hit(s.minority()...)...)
		})},
		{Name: "isolate-follower", About: "cut a follower off", inject: always(func(s *faultEnv) {
			s.Isolate(how, s.hitFollower())
		})},
		{Name: "cut-from-leader", About: "cut one way, from the leader", inject: always(func(s *faultEnv) {
			for _, follower := range s.followers {
				s.Cut(how, s.hitLeader(), follower)
			}
		})},
		{Name: "cut-to-leader", About: "cut one way, to the leader", inject: always(func(s *faultEnv) {
			for _, follower := range s.followers {
				s.Cut(how, follower, s.hitLeader())
			}
		})},
		{Name: "bridge", About: "split in two, with one member that reaches both halves",
			inject: always(func(s *faultEnv) {
				s.Partition(how, s.hit(s.minority()...), s.hit(s.followers[len(s.Members)/2:]...))
			})},
	}
	if how == testbed.Silent {
		for i := range faults {
			faults[i].Name += "-silently"
			faults[i].About += ", closing no connection"
		}
	}
	return faults
}
