package server

import (
	"context"
	"errors"
	"net"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/tools/testbed/diskfault"
	"github.com/muster/muster/server/disk"
)

// inheritedFaults is empty unless the testbed started this process.
type inheritedFaults struct {
	orders net.Conn
	disk   *disk.Faults
}

func inheritFaults(logger hclog.Logger) (inheritedFaults, error) {
	orders, err := diskfault.Inherited()
	if orders == nil {
		return inheritedFaults{}, err
	}
	return inheritedFaults{orders, disk.NewFaults(logger)}, nil
}

func (s *Server) obeyFaults() {
	if s.faults.orders == nil {
		return
	}
	context.AfterFunc(s.ctx, func() { _ = s.faults.orders.Close() })
	go diskfault.Obey(s.faults.orders, func(order diskfault.Order) error {
		if order != diskfault.Snapshot {
			return s.faults.disk.CarryOut(order)
		}
		if err := s.takeSnapshot(minTrailingEntries); !errors.Is(err, raft.ErrNothingNewToSnapshot) {
			return err
		}
		return nil
	})
}
