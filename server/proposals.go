package server

import (
	"context"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
)

const (
	// commandOverhead is what a command counts for in a batch beyond its size.
	commandOverhead = 256
	// batchBytes is passed only by a batch of one command.
	batchBytes = 4 << 20
	// maxCommandBytes has room for the largest request and its envelope.
	maxCommandBytes = request.MaxBytes + 1<<20
	// maxBatchesInFlight is small so that, under load, commands pile up into
	// large batches. An idle member sends at once.
	maxBatchesInFlight = 2
	// forwardTimeout is how long a batch may stay neither applied nor refused.
	forwardTimeout = 5 * time.Second
)

type proposal struct {
	ctx     context.Context
	command *logpb.Command
	size    int
	// work is what fsm.Machine.Forecast expects the command to take.
	work  int64
	reply func(*pb.Reply)
	began metering.Moment
}

type sentBatch struct {
	proposals []proposal
	// cancel ends the wait for a refusal.
	cancel context.CancelFunc
}

// proposalQueue gathers this member's commands into batches, forwards those to the leader, and answers from the
// member's own Apply. It never sends a command twice: if in doubt it answers RETRY, and the session's owner sends it
// again. It calls replies without its lock, since they may propose again.
type proposalQueue struct {
	node    *consensus.Node
	metrics *metrics
	// origin tells this process's batches from all others.
	origin uint64
	// changed is raised when there may be a batch to send.
	changed wake.Signal

	mu sync.Mutex
	// renewals go first: behind a backlog of writes, a healthy lease could expire.
	renewals, writes []proposal
	lastID           uint64
	inFlight         map[uint64]sentBatch
	// stalledSince is when writes last stopped making progress. Retries do not reset it; going idle does.
	stalledSince, lastFailure time.Time
	closed                    bool
}

func newProposalQueue(node *consensus.Node, metrics *metrics) *proposalQueue {
	return &proposalQueue{
		node: node, metrics: metrics,
		origin: rand.Uint64(), changed: wake.NewSignal(), inFlight: map[uint64]sentBatch{},
	}
}

// add follows session.Link's rules.
func (q *proposalQueue) add(ctx context.Context, command *logpb.Command, work int64, reply func(*pb.Reply)) {
	p := proposal{ctx, command, command.SizeVT() + commandOverhead, work, reply, metering.Now()}
	queue := &q.writes
	if session.IsRenewal(command.GetCall()) {
		queue = &q.renewals
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		go reply(session.Retry(false, "the member is shutting down"))
	case p.size > maxCommandBytes:
		err := pb.Errorf(pb.Code_CODE_TOO_LARGE, "the call is %d bytes, over the limit of %d", p.size, maxCommandBytes)
		go reply(&pb.Reply{Error: err})
	default:
		idle := q.waiting()+len(q.inFlight) == 0
		if idle && !q.stalledSince.IsZero() && time.Since(q.lastFailure) > consensus.StallTimeout {
			q.stalledSince = time.Time{}
		}
		*queue = append(*queue, p)
		q.changed.Raise()
	}
}

// commit proposes one of the member's own commands, once, and reports whether the member applied it before ctx ended.
func (q *proposalQueue) commit(ctx context.Context, command *logpb.Command) bool {
	replies := make(chan *pb.Reply, 1)
	q.add(ctx, command, 0, func(reply *pb.Reply) { replies <- reply })
	select {
	case reply := <-replies:
		return reply.GetError() == nil
	case <-ctx.Done():
		return false
	}
}

func (q *proposalQueue) waiting() int { return len(q.renewals) + len(q.writes) }

// forward sends batches to the leader until ctx ends, and then answers what is left.
func (q *proposalQueue) forward(ctx context.Context) {
	var sent sync.WaitGroup
	for q.changed.Wait(ctx) {
		// On a busy machine, callers that are ready to run get to join the batch.
		runtime.Gosched()
		if l := q.node.AwaitLeader(); l != nil {
			q.sendBatch(l, &sent)
		}
	}
	q.mu.Lock()
	queued := slices.Concat(q.renewals, q.writes)
	q.renewals, q.writes = nil, nil
	q.closed = true
	q.mu.Unlock()
	answerAll(queued, session.Retry(false, "the member is shutting down"))
	sent.Wait()
}

func (q *proposalQueue) sendBatch(l *consensus.Leadership, sent *sync.WaitGroup) {
	ctx, cancel := context.WithTimeout(l.Context, forwardTimeout)
	batch := q.take(cancel)
	if batch == nil {
		cancel()
		return
	}
	encoded, err := batch.MarshalVT()
	await, id := func() error { return err }, batch.GetId()
	if err == nil {
		await = q.node.Forward(ctx, l, encoded)
	}
	sent.Go(func() {
		err := await()
		if ctx.Err() == nil { // It has ended if the batch was applied.
			wake.After(ctx, consensus.RetryPause) // The batch keeps its place for a moment, or retries would spin.
		}
		if failed := q.remove(id, false); failed != nil {
			q.metrics.proposalsFailed.Add(float64(len(failed)))
			answerAll(failed, session.Retry(true, "the leader did not confirm the write: "+err.Error()))
		}
	})
}

// take puts the next batch in flight. It returns nil if there is none, or no room.
func (q *proposalQueue) take(cancel context.CancelFunc) *logpb.Batch {
	var taken, abandoned []proposal
	defer func() { answerAll(abandoned, session.Retry(false, "the caller gave up")) }()
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.inFlight) >= maxBatchesInFlight {
		return nil
	}
	size, work := 0, int64(0)
	for _, queue := range []*[]proposal{&q.renewals, &q.writes} {
		for len(*queue) > 0 && work < fsm.EntryWork && (size == 0 || size+(*queue)[0].size <= batchBytes) {
			p := (*queue)[0]
			(*queue)[0], *queue = proposal{}, (*queue)[1:]
			size += p.size
			work += p.work
			if p.ctx.Err() == nil {
				taken = append(taken, p)
			} else {
				abandoned = append(abandoned, p)
			}
		}
	}
	if q.waiting() > 0 {
		q.changed.Raise()
	}
	if len(taken) == 0 {
		return nil
	}
	q.lastID++
	q.inFlight[q.lastID] = sentBatch{taken, cancel}
	if q.stalledSince.IsZero() {
		q.stalledSince = time.Now()
	}
	batch := &logpb.Batch{Origin: q.origin, Id: q.lastID, Commands: make([]*logpb.Command, len(taken))}
	for i, p := range taken {
		batch.Commands[i] = p.command
	}
	return batch
}

// remove takes a batch out of flight, if it still is.
func (q *proposalQueue) remove(id uint64, applied bool) []proposal {
	q.mu.Lock()
	defer q.mu.Unlock()
	batch, ok := q.inFlight[id]
	if !ok {
		return nil
	}
	batch.cancel()
	delete(q.inFlight, id)
	switch {
	case !applied:
		q.lastFailure = time.Now()
	case len(q.inFlight) > 0:
		q.stalledSince = time.Now()
	default:
		q.stalledSince = time.Time{}
	}
	if q.waiting() > 0 {
		q.changed.Raise()
	}
	return batch.proposals
}

// resolve answers the commands of a batch that has been applied, if that is this member's.
func (q *proposalQueue) resolve(result fsm.BatchResult) {
	if result.Origin != q.origin {
		return
	}
	now := metering.Now()
	for i, p := range q.remove(result.ID, true) {
		reply := result.Replies[i]
		switch call := p.command.GetCall(); {
		case session.IsRenewal(call):
			q.metrics.calls.Observe(request.Renewal, now-p.began, reply.GetError())
		case call.GetRequest() != nil:
			q.metrics.calls.Observe(request.Write, now-p.began, reply.GetError())
		}
		p.reply(reply)
	}
}

func (q *proposalQueue) failInFlight(reason string) {
	q.mu.Lock()
	ids := slices.Sorted(maps.Keys(q.inFlight))
	q.mu.Unlock()
	for _, id := range ids {
		answerAll(q.remove(id, false), session.Retry(true, reason))
	}
}

// backlog returns how many commands are unanswered and, if there are any, since when none was applied.
func (q *proposalQueue) backlog() (commands int, stalledSince time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	commands = q.waiting()
	for _, batch := range q.inFlight {
		commands += len(batch.proposals)
	}
	if commands == 0 {
		return 0, time.Time{}
	}
	return commands, q.stalledSince
}

func answerAll(proposals []proposal, reply *pb.Reply) {
	for _, p := range proposals {
		p.reply(reply)
	}
}
