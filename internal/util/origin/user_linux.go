package origin

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Both lookups report uid 0 for a socket that its process has closed, so a caller could pose as root by sending and
// closing at once. They therefore reject a socket that has no inode, which is how a closed one appears.
var lookups = []lookup{askSockDiag, searchProc}

// These are the structures of sock_diag(7). Ports and addresses are big-endian.
type (
	diagSocketID struct {
		SourcePort, DestinationPort [2]byte
		Source, Destination         [16]byte
		Interface                   uint32
		Cookie                      [2]uint32
	}
	diagRequest struct {
		Header                          unix.NlMsghdr
		Family, Protocol, Extensions, _ uint8
		States                          uint32
		ID                              diagSocketID
	}
	diagReply struct {
		Header                                     unix.NlMsghdr
		Family, State, Timer, Retransmissions      uint8
		ID                                         diagSocketID
		Expires, ReadQueue, WriteQueue, UID, Inode uint32
	}
)

// askSockDiag takes constant time, however many sockets there are.
func askSockDiag(e Ends) (uint32, error) {
	const all = ^uint32(0)
	request := diagRequest{
		Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: all, ID: diagSocketID{Cookie: [2]uint32{all, all}},
	}
	request.Header = unix.NlMsghdr{
		Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST,
	}
	if e.Remote.Addr().Is4() {
		request.Family = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request.ID.SourcePort[:], e.Remote.Port())
	binary.BigEndian.PutUint16(request.ID.DestinationPort[:], e.Local.Port())
	copy(request.ID.Source[:], e.Remote.Addr().AsSlice())
	copy(request.ID.Destination[:], e.Local.Addr().AsSlice())
	message, _ := binary.Append(nil, binary.NativeEndian, request) // its size is fixed

	socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK,
		unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return 0, err
	}
	defer unix.Close(socket)
	// The kernel queues its reply before Sendto returns.
	if err := unix.Sendto(socket, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return 0, err
	}
	answer := make([]byte, 1024)
	if _, err := unix.Read(socket, answer); err != nil {
		return 0, err
	}
	var reply diagReply
	if err := binary.Read(bytes.NewReader(answer), binary.NativeEndian, &reply); err != nil {
		return 0, err
	}
	// If there is no such connection, the kernel returns the socket that listens on that port instead.
	if reply.Header.Type != unix.SOCK_DIAG_BY_FAMILY || reply.Inode == 0 ||
		reply.ID.DestinationPort != request.ID.DestinationPort {
		return 0, errNoSocket
	}
	return reply.UID, nil
}

// searchProc reads every socket's line, for kernels without sock_diag.
func searchProc(e Ends) (uint32, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, err
	}
	is := func(want netip.AddrPort, ip net.IP, port uint64) bool {
		return port == uint64(want.Port()) && ip.Equal(want.Addr().AsSlice())
	}
	//nolint:staticcheck // deprecated in favour of sock_diag, for which this is the fallback
	for _, list := range []func() (procfs.NetTCP, error){proc.NetTCP, proc.NetTCP6} {
		sockets, err := list()
		if err != nil && !errors.Is(err, syscall.ENOENT) { // IPv6 may be off
			return 0, err
		}
		for _, s := range sockets {
			if s.Inode != 0 && is(e.Remote, s.LocalAddr, s.LocalPort) && is(e.Local, s.RemAddr, s.RemPort) {
				return uint32(s.UID), nil
			}
		}
	}
	return 0, errNoSocket
}
