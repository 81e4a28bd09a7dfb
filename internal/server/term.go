package server

import (
	"runtime"

	"github.com/hashicorp/raft"
)

// termStore keeps raft from panicking when it cannot save its term, as on a full disk.
type termStore struct{ raft.StableStore }

func (t termStore) SetUint64(key []byte, value uint64) error {
	if string(key) != "CurrentTerm" {
		return t.StableStore.SetUint64(key, value)
	}
	// NewRaft saves the term that it has just read, on its caller's goroutine.
	if stored, err := t.GetUint64(key); err == nil && stored == value {
		return nil
	}
	if t.StableStore.SetUint64(key, value) != nil {
		// This is raft's main loop, which must not go on in a term that it could
		// forget. The disk has reported the failure, so the member is stopping.
		runtime.Goexit()
	}
	return nil
}
