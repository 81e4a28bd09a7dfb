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

// A lookup returns the user whose socket is at the remote end.
type lookup func(Ends) (uid uint32, err error)

var errNoSocket = errors.New("no open socket on this machine is at that address")

// proven is the lookup that has worked. A failure is not kept, since it may be a passing lack of descriptors.
var proven atomic.Pointer[lookup]

// workingLookup returns the first of this system's that is right about a connection
// of the process to itself. Sandboxes and small kernels lack some.
func workingLookup() (lookup, error) {
	if find := proven.Load(); find != nil {
		return *find, nil
	}
	var failures []string
	for _, find := range lookups {
		err := tryOnSelf(find)
		if err == nil {
			proven.Store(&find)
			return find, nil
		}
		failures = append(failures, err.Error())
	}
	return nil, fmt.Errorf("other users of this machine cannot be kept out, since the system does not say whose a socket is (%s)",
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

// CanCheckUsers returns why CheckUser would pass every caller, or nil. A server asks as it starts, and tells
// its user. Once the answer has been nil, no failure lets a caller through.
func CanCheckUsers() error {
	_, err := workingLookup()
	return err
}

// CheckUser returns an error if the caller is on this machine, and is neither this
// process's user nor root, who could become that user anyway. Other hosts pass,
// and so does everyone where CanCheckUsers fails.
func (e Ends) CheckUser() error {
	if !e.withinMachine() {
		return nil
	}
	find, err := workingLookup()
	if err != nil {
		return nil //nolint:nilerr // or the owner would be refused too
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

// ownAddresses is listed anew at most once a second, since a host may have thousands, and as many callers.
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
		all, _ := net.InterfaceAddrs() // where they cannot be listed, withinMachine still knows the usual ones
		s.listed, s.set = time.Now(), map[netip.Addr]bool{}
		for _, own := range all {
			prefix, _ := netip.ParsePrefix(own.String())
			s.set[prefix.Addr()] = true
		}
	}
	return s.set[address]
}

// WithoutOtherUsers returns a listener that hands the connections that CheckUser refuses
// to refuse, which must close them and not block. If it is nil they are just closed.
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
