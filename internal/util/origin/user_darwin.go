package origin

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

var lookups = []lookup{searchPCBList}

// The list that netstat reads has several records for each socket. Each begins with its length and kind, and is padded
// to 8 bytes. The layouts are XNU's xinpcb_n and xsocket_n, which are private, so workingLookup tests them before use.
const (
	recordHeaderBytes = 8
	kindSocket        = 0x01
	kindPCB           = 0x10

	pcbForeignPort, pcbLocalPort       = 16, 18
	pcbVersionFlags, flagIPv4          = 44, 0x1
	pcbForeignAddress, pcbLocalAddress = 48, 64
	socketUID                          = 64
)

func searchPCBList(e Ends) (uint32, error) {
	list, err := unix.SysctlRaw("net.inet.tcp.pcblist_n")
	if err != nil {
		return 0, err
	}
	// The list's header has a count where the others have a kind.
	for header, found := true, false; len(list) >= recordHeaderBytes; header = false {
		size, kind := int(binary.NativeEndian.Uint32(list)), binary.NativeEndian.Uint32(list[4:])
		if size < recordHeaderBytes || size > len(list) {
			break
		}
		switch record := list[:size]; {
		case header:
		case kind == kindPCB && size >= pcbLocalAddress+16:
			found = pcbEnd(record, pcbLocalAddress, pcbLocalPort) == e.Remote &&
				pcbEnd(record, pcbForeignAddress, pcbForeignPort) == e.Local
		case kind == kindSocket && size >= socketUID+4 && found:
			return binary.NativeEndian.Uint32(record[socketUID:]), nil
		}
		list = list[min((size+7)&^7, len(list)):]
	}
	return 0, errNoSocket
}

func pcbEnd(record []byte, addressAt, portAt int) netip.AddrPort {
	address := netip.AddrFrom16([16]byte(record[addressAt:]))
	if record[pcbVersionFlags]&flagIPv4 != 0 {
		address = netip.AddrFrom4([4]byte(record[addressAt+12:]))
	}
	return netip.AddrPortFrom(address, binary.BigEndian.Uint16(record[portAt:]))
}
