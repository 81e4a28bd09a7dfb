package keyspace

import (
	"strings"

	"github.com/muster/muster/internal/api/keyrange"
)

// A meter follows the Size of the keys and queues in one scope. It is no part of the state: it begins with a scan,
// and then always says what another scan would.
type meter struct {
	scope keyrange.Scope
	size  int64
}

// lastSegment is what meters are found by. One lookup for each segment of a key then finds all that it counts for,
// however they nest.
func lastSegment(scope keyrange.Scope) string {
	path := strings.TrimSuffix(string(scope), "/")
	return path[strings.LastIndexByte(path, '/')+1:]
}

// SizeOf is Size for a scope that is not empty. The first call scans the scope, and later ones take constant time
// until StopMetering. It counts as a write for the purposes of locking.
func (s *Store) SizeOf(scope keyrange.Scope) int64 {
	if m := s.meters[lastSegment(scope)]; m != nil && m.scope == scope {
		return m.size
	}
	m, all := &meter{scope: scope}, scope.All()
	for version := range s.Ascend(all) {
		m.size += keyCost + version.bytes()
	}
	s.queues.Ascend(all.Start, func(name string, items [][]byte) bool {
		if !all.Contains(name) {
			return false
		}
		m.size += queueCost
		for _, item := range items {
			m.size += itemCost + int64(len(name)+len(item))
		}
		return true
	})
	s.meters[lastSegment(scope)] = m
	return m.size
}

// StopMetering releases what SizeOf keeps for a scope.
func (s *Store) StopMetering(scope keyrange.Scope) { delete(s.meters, lastSegment(scope)) }

// meter notes that a key or a queue has grown.
func (s *Store) meter(name string, growth int64) {
	if len(s.meters) == 0 {
		return
	}
	for end := 0; ; {
		segment, _, found := strings.Cut(name[end:], "/")
		if !found {
			return
		}
		end += len(segment) + 1
		if m := s.meters[segment]; m != nil && string(m.scope) == name[:end] {
			m.size += growth
		}
	}
}
