package consensus

import (
	"io"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/server/disk"
)

// LogEnd is where a stopped member's log ends, and the members as of there.
type LogEnd struct {
	Term, Index uint64
	Members     []Member
}

// Replay passes a stopped member's latest snapshot to restore, and each later entry, committed or not, to apply.
func Replay(
	store *disk.Store, restore func(io.Reader) error, apply func(index, term uint64, data []byte) error,
) (end LogEnd, err error) {
	saved, err := store.Snapshots.List()
	if err != nil {
		return end, err
	}
	if len(saved) > 0 {
		meta, state, err := store.Snapshots.Open(saved[0].ID)
		if err != nil {
			return end, err
		}
		defer state.Close()
		end = LogEnd{meta.Term, meta.Index, membersOf(meta.Configuration)}
		if err := restore(state); err != nil {
			return end, err
		}
	}
	last, err := store.Log.LastIndex()
	for err == nil && end.Index < last {
		var entry raft.Log
		if err := store.Log.GetLog(end.Index+1, &entry); err != nil {
			return end, err
		}
		switch end.Term, end.Index = entry.Term, entry.Index; entry.Type {
		case raft.LogCommand:
			err = apply(entry.Index, entry.Term, entry.Data)
		case raft.LogConfiguration:
			end.Members = membersOf(raft.DecodeConfiguration(entry.Data))
		}
	}
	return end, err
}

// Rewrite has a directory begin with the history, and with the members of its identity as voters. It closes the store.
func Rewrite(store *disk.Store, purpose disk.Rewrite, history disk.History) error {
	voters, err := ParseMembers(history.Identity.Members)
	if err != nil {
		return err
	}
	history.Identity.Joined = true
	history.Configuration = configurationOf(voters)
	if err := store.Rewrite(purpose, history); err != nil {
		return err
	}
	return store.Close()
}
