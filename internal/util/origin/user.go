package origin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// A lookup returns the uid that owns the socket at the remote end.
type lookup func(Ends) (uid uint32, err error)

var errNoSocket = errors.New("no open socket on this machine is at that address")

// cachedLookup is the lookup that worked. Failures are not cached, since they may be temporary, like a lack of file
// descriptors.
var cachedLookup atomic.Pointer[lookup]

// workingLookup returns the first lookup that gives the right uid for a connection from this process to itself. Some
// lookups are unavailable in sandboxes and minimal kernels.
func workingLookup() (lookup, error) {
	if find := cachedLookup.Load(); find != nil {
		return *find, nil
	}
	var failures []string
	for _, find := range lookups {
		err := tryOnSelf(find)
		if err == nil {
			cachedLookup.Store(&find)
			return find, nil
		}
		failures = append(failures, err.Error())
	}
	return nil, fmt.Errorf(
		"other users of this machine cannot be kept out, since the system does not say whose a socket is (%s)",
		strings.Join(failures, "; "))
}

func tryOnSelf(find lookup) error {
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer listener.Close()
	conn, err := new(net.Dialer).DialContext(context.Background(), "tcp", listener.Addr().String())
	if err != nil {
		return err
	}
	defer conn.Close()
	uid, err := find(parse(conn.RemoteAddr().String(), conn.LocalAddr().String()))
	if err == nil && int(uid) != os.Geteuid() {
		return fmt.Errorf("it takes uid %d for uid %d", os.Geteuid(), uid)
	}
	return err
}

// CanCheckUsers returns an error if this system cannot identify local callers, so that CheckUser would allow everyone.
// A server calls it at startup to warn its operator. Once it has returned nil, CheckUser fails closed.
func CanCheckUsers() error {
	_, err := workingLookup()
	return err
}

// CheckUser returns an error if the caller is on this machine and is neither this process's user nor root, who could
// become that user anyway. It allows callers on other hosts, and allows everyone if CanCheckUsers fails.
func (e Ends) CheckUser() error {
	if !e.withinMachine() {
		return nil
	}
	find, err := workingLookup()
	if err != nil {
		return nil //nolint:nilerr // otherwise the owner would be refused too
	}
	switch uid, err := find(e); {
	case err != nil:
		return fmt.Errorf("the user of the caller at %s is unknown: %w", e.Remote, err)
	case uid != 0 && int(uid) != os.Geteuid():
		return fmt.Errorf("the caller is another user of this machine (uid %d, not %d)", uid, os.Geteuid())
	}
	return nil
}

func (e Ends) withinMachine() bool {
	remote := e.Remote.Addr()
	if !remote.IsValid() {
		return false
	}
	if remote.IsLoopback() || e.Local.Addr().IsLoopback() || remote == e.Local.Addr() {
		return true
	}
	return ownAddresses.has(remote)
}

// ownAddresses is refreshed at most once a second, since a host may have thousands of addresses and of callers.
var ownAddresses addressSet

type addressSet struct {
	mu     sync.Mutex
	listed time.Time
	set    map[netip.Addr]bool
}

func (s *addressSet) has(address netip.Addr) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.listed) > time.Second {
		all, _ := net.InterfaceAddrs() // on an error, withinMachine still recognises the usual addresses
		s.listed = time.Now()
		s.set = map[netip.Addr]bool{}
		for _, own := range all {
			prefix, _ := netip.ParsePrefix(own.String())
			s.set[prefix.Addr()] = true
		}
	}
	return s.set[address]
}

// WithoutOtherUsers returns a listener that passes the connections that CheckUser rejects to refuse, which must close
// them and must not block. If refuse is nil, they are simply closed.
func WithoutOtherUsers(listener net.Listener, refuse func(conn net.Conn, cause error)) net.Listener {
	if refuse == nil {
		refuse = func(conn net.Conn, _ error) { _ = conn.Close() }
	}
	return ownersListener{listener, refuse}
}

type ownersListener struct {
	net.Listener
	refuse func(net.Conn, error)
}

func (l ownersListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if err = OfConn(conn).CheckUser(); err == nil {
			return conn, nil
		}
		l.refuse(conn, err)
	}
}
