package transport

import (
	"net"
	"slices"
	"sync"
)

// maxStrangers is more than the other members open at once.
const maxStrangers = 32

// strangers are the connections that have yet to prove themselves. Unbounded,
// they could take the files that the log needs. The oldest makes room, since a
// member is through in one exchange and must not have to wait for idlers.
type strangers struct {
	mu    sync.Mutex
	conns []net.Conn
}

func (s *strangers) add(conn net.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.conns) == maxStrangers {
		_ = s.conns[0].Close()
		s.conns = slices.Delete(s.conns, 0, 1)
	}
	s.conns = append(s.conns, conn)
}

func (s *strangers) remove(conn net.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns = slices.DeleteFunc(s.conns, func(other net.Conn) bool { return other == conn })
}
