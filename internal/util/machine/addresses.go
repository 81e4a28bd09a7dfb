package machine

import (
	"net"
	"net/netip"
)

// Addresses returns the addresses of the interfaces that lead to other hosts, except link-local
// ones. Those on a loopback interface are left out too: they are often virtual, and shared by many hosts.
func Addresses() (addresses []netip.Addr) {
	interfaces, _ := net.Interfaces() // without them, there are none to give
	for _, iface := range interfaces {
		if iface.Flags&net.FlagLoopback != 0 {
			continue
		}
		assigned, _ := iface.Addrs() // it may have just gone away
		for _, a := range assigned {
			if network, ok := a.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
				address, _ := netip.AddrFromSlice(network.IP)
				addresses = append(addresses, address.Unmap())
			}
		}
	}
	return addresses
}
