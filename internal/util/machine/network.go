package machine

import (
	"fmt"
	"net"
	"net/netip"
)

// InterfaceWith returns the name of the interface that has an address, and the
// address's subnet there, unless it is loopback. An address that belongs to a NAT has neither.
func InterfaceWith(address netip.Addr) (name string, subnet netip.Prefix, err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return "", subnet, fmt.Errorf("list the network interfaces: %w", err)
	}
	for _, iface := range interfaces {
		if address.IsLoopback() && iface.Flags&net.FlagLoopback != 0 {
			return iface.Name, subnet, nil
		}
		addresses, _ := iface.Addrs() // it may have just gone away
		for _, a := range addresses {
			if network, ok := a.(*net.IPNet); ok && network.IP.Equal(address.AsSlice()) {
				bits, _ := network.Mask.Size()
				return iface.Name, netip.PrefixFrom(address, bits).Masked(), nil
			}
		}
	}
	return "", subnet, nil
}
