package consensus

import (
	"bytes"
	"fmt"

	"github.com/hashicorp/raft"
)

// maxEagerBytes is the largest command that raft is given with its data.
const maxEagerBytes = 64 << 10

// omitted is the Extensions of an entry whose data has been left out.
var omitted = []byte("data omitted")

// lazyLog is the log as raft sees it: large commands have no data until Node.entryData reads it.
// Raft reads hundreds of entries at once for a lagging follower, and every committed one for
// the state machine. It bounds them only by count, so they could take all the memory.
type lazyLog struct{ raft.LogStore }

func (l lazyLog) GetLog(index uint64, entry *raft.Log) error {
	err := l.LogStore.GetLog(index, entry)
	if err == nil && entry.Type == raft.LogCommand && len(entry.Data) > maxEagerBytes {
		entry.Data, entry.Extensions = nil, omitted
	}
	return err
}

func (l lazyLog) IsMonotonic() bool {
	log, ok := l.LogStore.(raft.MonotonicLogStore)
	return ok && log.IsMonotonic()
}

// entryData returns the data of an entry from raft. It fails if the log no longer has that entry.
func (n *Node) entryData(entry *raft.Log) ([]byte, error) {
	if !bytes.Equal(entry.Extensions, omitted) {
		return entry.Data, nil
	}
	var stored raft.Log
	if err := n.store.Log.GetLog(entry.Index, &stored); err != nil {
		return nil, err
	}
	if stored.Term != entry.Term {
		return nil, fmt.Errorf("log entry %d has been replaced", entry.Index)
	}
	return stored.Data, nil
}
