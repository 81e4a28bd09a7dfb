package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
)

// ParseNetworks reads IP addresses and CIDR networks.
func ParseNetworks(texts []string) (networks []netip.Prefix, err error) {
	for _, text := range texts {
		network, err := netip.ParsePrefix(text)
		if address, addressErr := netip.ParseAddr(text); addressErr == nil {
			network, err = address.Unmap().Prefix(address.Unmap().BitLen())
		}
		if err != nil {
			return nil, fmt.Errorf("%q is neither an IP address nor a CIDR network", text)
		}
		networks = append(networks, network)
	}
	return networks, nil
}

// allowedNetworks is the gate of a TCPStore port that other hosts can reach.
type allowedNetworks []netip.Prefix

var errNotAllowed = errors.New("its address is not in --torch-allow")

func (networks allowedNetworks) Admit(_ context.Context, peer netip.Addr) error {
	if !slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(peer) }) {
		return errNotAllowed
	}
	return nil
}

func (allowedNetworks) Introduce(context.Context, netip.Addr, string) error {
	return errors.New("this store belongs to no round")
}
