package keyspace

import (
	"slices"

	"github.com/muster/muster/internal/api/keyrange"
)

// A queue is a slice that only grows at its end and shrinks at its front, so a
// frozen view's items never change. An empty queue does not exist.

type queueUndo struct {
	name       string
	items      [][]byte
	addedBytes int64
	popped     bool
}

// Push adds an item to a queue and returns the new length.
func (s *Store) Push(name string, item []byte) int {
	items, _ := s.queues.Get(name)
	s.replaceQueue(name, items, append(items, item), int64(len(name)+len(item)))
	s.openPushes = append(s.openPushes, name)
	return len(items) + 1
}

// Pop takes a queue's oldest item, and returns the length before that.
func (s *Store) Pop(name string) (item []byte, length int) {
	items, ok := s.queues.Get(name)
	if !ok {
		return nil, 0
	}
	s.replaceQueue(name, items, items[1:], -int64(len(name)+len(items[0])))
	return items[0], len(items)
}

// DeleteQueues empties the queues whose names lie in r.
func (s *Store) DeleteQueues(r keyrange.Range) {
	var names []string
	s.queues.Ascend(r.Start, func(name string, _ [][]byte) bool {
		if r.Contains(name) {
			names = append(names, name)
		}
		return r.Contains(name)
	})
	for _, name := range names {
		items, _ := s.queues.Get(name)
		var size int64
		for _, item := range items {
			size += int64(len(name) + len(item))
		}
		s.replaceQueue(name, items, nil, -size)
	}
}

func (s *Store) replaceQueue(name string, from, to [][]byte, addedBytes int64) {
	s.queueUndo = append(s.queueUndo, queueUndo{name, from, addedBytes, len(to) < len(from)})
	s.setQueue(name, to, addedBytes)
}

func (s *Store) setQueue(name string, items [][]byte, addedBytes int64) {
	before := s.Size()
	s.dataBytes += addedBytes
	var replaced [][]byte
	if len(items) == 0 {
		replaced, _ = s.queues.Delete(name)
	} else {
		replaced, _ = s.queues.Set(name, items)
	}
	s.queueItems += int64(len(items) - len(replaced))
	s.meter(name, s.Size()-before)
}

func (s *Store) rollbackQueues() {
	for _, undo := range slices.Backward(s.queueUndo) {
		s.setQueue(undo.name, undo.items, -undo.addedBytes)
	}
	s.queueUndo, s.openPushes = nil, nil
}

// freePopped moves a queue to a new array once the popped items, which the old one keeps alive, outweigh the cost of
// the copy. They cannot be cleared in place, since a frozen view may have them. It is for Commit.
func (s *Store) freePopped() {
	for _, undo := range s.queueUndo {
		switch items, _ := s.queues.Get(undo.name); {
		case len(items) == 0:
			delete(s.poppedBytes, undo.name)
		case undo.popped:
			s.poppedBytes[undo.name] += int64(len(undo.items[0])) + itemCost
			if s.poppedBytes[undo.name] >= int64(len(items))*itemCost {
				s.queues.Set(undo.name, slices.Clone(items))
				delete(s.poppedBytes, undo.name)
			}
		}
	}
}
