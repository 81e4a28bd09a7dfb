package fault

import (
	"context"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/tools/testbed/diskfault"
)

var diskFaults = []Fault{
	{Name: "stall-leader-disk", About: "make the leader's syncs hang", Disk: true,
		inject: func(s *faultEnv) error { return s.stall(s.hitLeader()) }},
	{Name: "stall-follower-disk", About: "make a follower's syncs hang", Disk: true,
		inject: func(s *faultEnv) error { return s.stall(s.hitFollower()) }},
	{Name: "fill-leader-disk", About: "fill the leader's disk, which must stop it", Disk: true,
		inject: func(s *faultEnv) error { return s.fill(s.hitLeader()) }},
	{Name: "fill-follower-disk", About: "fill a follower's disk, which must stop it", Disk: true,
		inject: func(s *faultEnv) error { return s.fill(s.hitFollower()) }},
	{Name: "power-cut-leader", About: "kill the leader, tearing its unsynced writes", Disk: true,
		inject: func(s *faultEnv) error { return testbed.CutPower(s.ctx, diskfault.TearUnsynced, s.hitLeader()) }},
	{Name: "power-cut-all", About: "kill every member, losing all unsynced writes", Disk: true, Outage: true,
		inject: func(s *faultEnv) error {
			return testbed.CutPower(s.ctx, diskfault.LoseUnsynced, s.hit(s.Members...)...)
		}},
	{Name: "crash-saving-snapshot", About: "kill the leader when its snapshot is half written", Disk: true,
		inject: func(s *faultEnv) error { return s.hitLeader().CrashSaving(s.ctx) }},
	{Name: "crash-installing-snapshot", About: "kill a follower when the snapshot it was sent is half written",
		Disk: true, inject: func(s *faultEnv) error { return s.crashInstalling(diskfault.HaltInstalling) }},
	{Name: "crash-after-install", About: "kill a follower between installing a snapshot and emptying its log",
		Disk: true, inject: func(s *faultEnv) error { return s.crashInstalling(diskfault.HaltInstalled) }},
}

func (s *faultEnv) stall(m *testbed.Member) error {
	s.undo = append(s.undo, func() error { return m.Disk(s.ctx, diskfault.Repair) })
	return m.Disk(s.ctx, diskfault.Stall)
}

func (s *faultEnv) fill(m *testbed.Member) error {
	return s.withIdleWriter(m, func(write func(context.Context) error) error {
		return m.FillDisk(s.ctx, func() {
			ctx, cancel := context.WithTimeout(s.ctx, time.Second)
			defer cancel()
			_ = write(ctx) // Only the attempt matters.
		})
	})
}

func (s *faultEnv) crashInstalling(point diskfault.Order) error {
	m := s.hitFollower()
	return s.withIdleWriter(m, func(write func(context.Context) error) error {
		return m.CrashInstalling(s.ctx, point, func() error { return write(s.ctx) })
	})
}

// withIdleWriter calls use with a function that adds log entries through the other members, without changing any key or
// the revision. Without such writes, a disk fault would never trigger in an idle cluster.
func (s *faultEnv) withIdleWriter(victim *testbed.Member, use func(write func(context.Context) error) error) error {
	config := client.Config{FixedEndpoints: true}
	for _, m := range s.Others(victim) {
		config.Endpoints = append(config.Endpoints, m.Endpoint)
	}
	store, err := client.New(config)
	if err != nil {
		return err
	}
	defer store.Close()
	return use(func(ctx context.Context) error {
		_, err := store.Do(ctx, ops.Batch(ops.Delete([]byte("muster-chaos/never-set"))))
		return err
	})
}
