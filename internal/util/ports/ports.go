// Package ports reserves TCP ports for other processes to listen on.
package ports

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"syscall"
)

// This range is below the kernel's ephemeral ports and PyTorch's default ports.
const (
	firstPort = 12000
	lastPort  = 29000
)

// Port is a TCP port reserved for a child process, which can listen on it again after a restart.
type Port struct {
	Number int
	// Addr is the port on loopback, as host:port.
	Addr string
	// claim is the UDP port of the same number. Holding it excludes other callers of Reserve in any process, and the
	// kernel releases it if this process dies.
	claim io.Closer
}

func Reserve() (*Port, error) {
	var err error
	for range 100 {
		port := firstPort + rand.N(lastPort-firstPort)
		addr := fmt.Sprintf("127.0.0.1:%d", port)
		var claim io.Closer
		if claim, err = net.ListenPacket("udp", addr); err != nil {
			continue
		}
		if err = tryBind(port); err == nil {
			return &Port{Number: port, Addr: addr, claim: claim}, nil
		}
		_ = claim.Close()
	}
	return nil, fmt.Errorf("find a free port: %w", err)
}

func (p *Port) Release() { _ = p.claim.Close() }

// tryBind checks that a TCP port is free on every address. It blocks forks meanwhile, because a child would inherit the
// socket and keep the port busy.
func tryBind(port int) error {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	defer syscall.Close(fd)
	return syscall.Bind(fd, &syscall.SockaddrInet4{Port: port})
}
