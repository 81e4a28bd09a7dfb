package consensus

import (
	"bytes"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

func TestALaggingFollowerGetsLargeEntriesThatRaftDoesNotHold(t *testing.T) {
	const entries = 12
	h := start(t)
	data := bytes.Repeat([]byte("x"), 1<<20)
	var back atomic.Bool
	var received atomic.Int64
	h.m3.watchAppends(func(a *peerpb.Append) error {
		if !back.Load() {
			return errors.New("away")
		}
		for _, entry := range a.GetEntries() {
			if bytes.Equal(entry.GetData(), data) {
				received.Add(1)
			}
		}
		return nil
	})
	l := h.elect([]uint64{1, 2, 3})
	for range entries {
		done := make(chan error, 1)
		h.Propose(data, func(err error) { done <- err })
		require.NoError(t, <-done)
	}
	back.Store(true)
	h.eventually(func() bool { return received.Load() == entries })

	var entry raft.Log
	require.NoError(t, lazyLog{h.store.Log}.GetLog(h.LastIndex(), &entry))
	require.Nil(t, entry.Data)
	entry.Term = l.Term - 1
	_, err := h.entryData(&entry)
	require.ErrorContains(t, err, "replaced")
}
