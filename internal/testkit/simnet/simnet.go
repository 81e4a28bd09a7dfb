// Package simnet is a network in memory, for use inside one testing/synctest bubble.
//
// Connections behave like TCP's: bytes arrive in order or not at all, each write after a random
// latency. Unlike TCP's they have no backpressure, because a write that blocked while its caller
// held a sync.Mutex would stop the bubble's clock.
package simnet

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

// Network connects processes on named hosts.
type Network struct {
	latency time.Duration

	// mu guards the network, and all its processes, listeners and connections.
	mu        sync.Mutex
	hosts     map[string]netip.Addr
	listeners map[string]*listener
	ends      map[*conn]struct{}
	faults    map[*Fault]struct{}
	// changed is closed and replaced when the faults change.
	changed  chan struct{}
	lastPort uint16
}

// New returns a network on which each write takes between latency and twice that to arrive.
func New(latency time.Duration) *Network {
	return &Network{
		latency: latency, hosts: map[string]netip.Addr{}, listeners: map[string]*listener{},
		ends: map[*conn]struct{}{}, faults: map[*Fault]struct{}{}, changed: make(chan struct{}),
	}
}

// Address returns the host:port of a port on a host. It is a loopback address, so that
// code which is given it by mistake cannot reach another machine.
func (n *Network) Address(host string, port uint16) string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return netip.AddrPortFrom(n.ip(host), port).String()
}

func (n *Network) ip(host string) netip.Addr {
	if _, known := n.hosts[host]; !known {
		n.hosts[host] = netip.AddrFrom4([4]byte{127, 77, 0, byte(len(n.hosts) + 1)})
	}
	return n.hosts[host]
}

func (n *Network) drawLatency() time.Duration { return n.latency + rand.N(n.latency+1) }

// Process owns sockets on one host.
type Process struct {
	network *Network
	host    string
	killed  bool
}

// NewProcess returns a process on the named host.
func (n *Network) NewProcess(host string) *Process { return &Process{network: n, host: host} }

// Kill closes the process's sockets as the kernel would. It can open no more.
func (p *Process) Kill() {
	n := p.network
	n.mu.Lock()
	defer n.mu.Unlock()
	p.killed = true
	for _, l := range n.listeners {
		if l.process == p {
			l.close()
		}
	}
	for c := range n.ends {
		if c.process == p {
			c.close()
		}
	}
}

// Listen opens an address from Network.Address.
func (p *Process) Listen(address string) (net.Listener, error) {
	addr, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, err
	}
	n := p.network
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.listeners[address] != nil || p.killed {
		return nil, &net.OpError{Op: "listen", Net: "tcp", Err: os.NewSyscallError("bind", syscall.EADDRINUSE)}
	}
	n.listeners[address] = &listener{process: p, addr: addr, arrived: wake.NewSignal()}
	return n.listeners[address], nil
}

// Dial is like net.Dialer's DialContext.
func (p *Process) Dial(ctx context.Context, _, address string) (net.Conn, error) {
	c, err := p.dial(ctx, address)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Err: err}
	}
	return c, nil
}

func (p *Process) dial(ctx context.Context, address string) (*conn, error) {
	addr, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, err
	}
	n := p.network
	for {
		n.mu.Lock()
		path := n.pathTo(p.host, addr.Addr())
		state, changed := n.stateOf(path), n.changed
		n.mu.Unlock()
		if state.HoldRequests || state.HoldReplies {
			select {
			case <-changed:
				continue
			case <-ctx.Done():
			}
		}
		if !wake.After(ctx, 2*(n.drawLatency()+state.Delay)) {
			return nil, ctx.Err()
		}
		return p.connect(path, addr)
	}
}

func (n *Network) pathTo(from string, to netip.Addr) path {
	for host, ip := range n.hosts {
		if ip == to {
			return path{from, host}
		}
	}
	return path{from: from}
}

func (p *Process) connect(path path, addr netip.AddrPort) (*conn, error) {
	const firstPort = 1024
	n := p.network
	n.mu.Lock()
	defer n.mu.Unlock()
	l, state := n.listeners[addr.String()], n.stateOf(path)
	if l == nil || p.killed || state.Refuse {
		return nil, os.NewSyscallError("connect", syscall.ECONNREFUSED)
	}
	n.lastPort = max(n.lastPort+1, firstPort)
	dialled, accepted := p.newConn(path, netip.AddrPortFrom(n.ip(p.host), n.lastPort)), l.process.newConn(path, addr)
	dialled.dialled = true
	dialled.peer, accepted.peer = accepted, dialled
	dialled.apply(state)
	accepted.apply(state)
	l.backlog = append(l.backlog, accepted)
	l.arrived.Raise()
	return dialled, nil
}

type listener struct {
	process *Process
	addr    netip.AddrPort
	arrived wake.Signal
	backlog []*conn
	closed  bool
}

func (l *listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.addr) }

func (l *listener) Accept() (net.Conn, error) {
	mu := &l.process.network.mu
	mu.Lock()
	defer mu.Unlock()
	for !l.closed && len(l.backlog) == 0 {
		mu.Unlock()
		<-l.arrived
		mu.Lock()
	}
	if l.closed {
		return nil, net.ErrClosed
	}
	c := l.backlog[0]
	l.backlog = l.backlog[1:]
	return c, nil
}

func (l *listener) Close() error {
	l.process.network.mu.Lock()
	defer l.process.network.mu.Unlock()
	l.close()
	return nil
}

func (l *listener) close() {
	if l.closed {
		return
	}
	l.closed = true
	delete(l.process.network.listeners, l.addr.String())
	for _, c := range l.backlog {
		c.close()
	}
	l.arrived.Raise()
}
