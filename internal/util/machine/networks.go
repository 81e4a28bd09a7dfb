package machine

import (
	"fmt"
	"net/netip"
	"slices"
)

// Networks are IP networks that an operator has listed.
type Networks []netip.Prefix

func ParseNetworks(texts []string) (networks Networks, err error) {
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

func (networks Networks) Contain(peer netip.Addr) bool {
	return slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(peer) })
}
