package keyspace

import (
	"strings"

	"github.com/muster/muster/internal/api/keyrange"
)

// A meter tracks the Size of the keys and queues in one scope. It is a cache, not replicated state: it starts from a
// scan and always equals what another scan would find.
type meter struct {
	scope keyrange.Scope
	size  int64
}

// lastSegment returns a scope's index in Store.meters. One lookup for each path segment of a key then finds all the
// meters that cover the key, however the scopes nest.
func lastSegment(scope keyrange.Scope) string {
	path := strings.TrimSuffix(string(scope), "/")
	return path[strings.LastIndexByte(path, '/')+1:]
}

// SizeOf is Size for a non-empty scope. The first call scans the scope, and later calls take constant time until
// StopMetering. The caller must hold the write lock.
func (s *Store) SizeOf(scope keyrange.Scope) int64 {
	if m := s.meters[lastSegment(scope)]; m != nil && m.scope == scope {
		return m.size
	}
	m := &meter{scope: scope}
	all := scope.All()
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

// meter adds the growth of a key or queue to every meter that covers it.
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
