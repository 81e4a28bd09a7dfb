package transport

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
)

// replicationPause holds raft's replication to one member.
type replicationPause struct {
	to      raft.ServerID
	term    uint64
	reached wake.Signal
	over    chan struct{}
}

// Replace has raft take a new record for a member that it is replicating to, by
// calling submit. Raft's replicator reads the old record without the lock under
// which it is replaced, so it is held in here meanwhile. prompt must give it
// something to send. Only a leader calls Replace, and one call at a time.
func (t *Transport) Replace(ctx context.Context, id uint64, prompt, submit func()) error {
	p := &replicationPause{to: serverID(id), term: t.raft.CurrentTerm(), reached: wake.NewSignal(), over: make(chan struct{})}
	t.pause.Store(p)
	defer close(p.over)
	defer t.pause.Store(nil)
	prompt()
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if !p.reached.Wait(ctx) {
		return errors.New("the member is busy with a snapshot or a large append")
	}
	submit()
	return t.AwaitRaft()
}

// heedPause is for the replicator alone. Heartbeats go on.
func (t *Transport) heedPause(to raft.ServerID, term uint64) {
	if p := t.pause.Load(); p != nil && p.to == to && p.term == term {
		p.reached.Raise()
		<-p.over
	}
}
