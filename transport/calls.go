package transport

import (
	"context"
	"time"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Forward sends an encoded batch to the leader, after those sent before it.
// Success has no reply, since the sender will apply the entry itself: await
// returns only when the batch is refused, its connection fails or its own
// context ends.
func (t *Transport) Forward(ctx context.Context, leader uint64, batch []byte) (await func(context.Context) error, err error) {
	p, err := t.peer(leader)
	if err != nil {
		return nil, err
	}
	o, err := p.connect(ctx, laneForward)
	if err != nil {
		return nil, err
	}
	// A frozen leader blocks the write, which must not outlast its office.
	defer context.AfterFunc(ctx, func() { o.fail(ctx.Err()) })()
	wait := o.start(&peerpb.Message{Body: &peerpb.Message_Forward{Forward: batch}})
	return func(ctx context.Context) error {
		_, err := wait(ctx)
		return err
	}, nil
}

// AnnounceCommit tells the followers, without blocking, that this member has
// committed its own entry at index while leading in term.
func (t *Transport) AnnounceCommit(term, index uint64) {
	committed := &peerpb.Committed{Term: term, Index: index}
	for _, p := range t.Roster().peers {
		p.committed.Store(committed)
		p.announce.Raise()
		p.noteCommittedMatch()
	}
}

func (t *Transport) control(ctx context.Context, to uint64, request *peerpb.Message) (*peerpb.Message, error) {
	p, err := t.peer(to)
	if err != nil {
		return nil, err
	}
	return p.control(ctx, request)
}

// ReadIndex asks the leader for a confirmed read index. term must have been
// read after the reads arrived, because it counts towards the quorum.
func (t *Transport) ReadIndex(ctx context.Context, leader, term uint64) (uint64, error) {
	reply, err := t.control(ctx, leader, &peerpb.Message{Body: &peerpb.Message_ReadIndex{ReadIndex: &peerpb.ReadIndex{Term: term}}})
	return reply.GetReadIndex().GetIndex(), err
}

// Term asks a peer for its current term.
func (t *Transport) Term(ctx context.Context, of uint64) (uint64, error) {
	reply, err := t.control(ctx, of, &peerpb.Message{Body: &peerpb.Message_Term{}})
	return reply.GetTerm(), err
}

// Standing asks a peer how it stands, and learns from the answer about its log, its disk and the way to it.
func (t *Transport) Standing(ctx context.Context, of uint64) (*peerpb.PeerStatus, error) {
	p, err := t.peer(of)
	if err != nil {
		return nil, err
	}
	// The time of a dial is no round trip.
	dialled, began := p.isConnected(laneControl), time.Now()
	reply, err := p.control(ctx, &peerpb.Message{Body: &peerpb.Message_Status{Status: &peerpb.PeerStatus{}}})
	if err != nil {
		return nil, err
	}
	if dialled {
		p.roundTrips.Add(time.Since(began))
	}
	standing := reply.GetStatus()
	p.syncTime.Store(standing.GetSyncNanos())
	// A snapshot is applied a moment before raft counts it as part of the log.
	p.noteHeld(min(standing.GetAppliedIndex(), standing.GetLastIndex()))
	return standing, nil
}

// ListWaits asks a peer for the waits parked on it.
func (t *Transport) ListWaits(ctx context.Context, of uint64, prefix []byte, limit uint32) (*pb.WaitList, error) {
	reply, err := t.control(ctx, of, &peerpb.Message{Body: &peerpb.Message_ListWaits{ListWaits: &peerpb.ListWaits{Prefix: prefix, Limit: limit}}})
	return reply.GetWaitList(), err
}

// Absence is why the latest call did not reach a peer, or nil if it did.
func (t *Transport) Absence(id uint64) error {
	p, err := t.peer(id)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.heard {
		return errSilent
	}
	return p.absence
}
