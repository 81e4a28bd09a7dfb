package proxy

import (
	"context"
	"errors"
	"net/netip"

	"github.com/muster/muster/internal/util/machine"
)

// allowedNetworks is the gate of a TCPStore port that other hosts can reach.
type allowedNetworks []netip.Prefix

var errNotAllowed = errors.New("its address is not in --torch-allow")

func (networks allowedNetworks) Admit(_ context.Context, peer netip.Addr) error {
	if !machine.Networks(networks).Contain(peer) {
		return errNotAllowed
	}
	return nil
}

func (allowedNetworks) Introduce(context.Context, netip.Addr, string) error {
	return errors.New("this store belongs to no round")
}
