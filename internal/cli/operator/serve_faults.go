package operator

import (
	"context"

	"github.com/muster/muster/internal/tools/testbed/diskfault"
	"github.com/muster/muster/server/member"
)

// startWithInheritedFaults starts a member. If the testbed started this process,
// the testbed can inject faults into the member's disk until the process ends.
func startWithInheritedFaults(ctx context.Context, cfg member.Config) (*member.Member, error) {
	orders, err := diskfault.Inherited()
	if err != nil {
		return nil, err
	}
	if orders == nil {
		return member.Start(ctx, cfg)
	}
	disk := diskfault.NewDisk(cfg.Server.Logger)
	cfg.Server.DiskFaults = disk.Hooks()
	running, err := member.Start(ctx, cfg)
	if err != nil {
		return nil, err
	}
	go diskfault.Obey(orders, func(order diskfault.Order) error {
		if order == diskfault.Snapshot {
			return running.Server().TakeSnapshot()
		}
		return disk.CarryOut(order)
	})
	return running, nil
}
