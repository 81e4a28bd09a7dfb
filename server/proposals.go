package server

import (
	"context"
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
)

// A member gathers its callers' commands into batches, hands those to the
// leader, and answers from its own Apply. It never sends a command twice: if in
// doubt it answers RETRY, and the session's owner sends it again.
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
)

type proposal struct {
	ctx     context.Context
	command *logpb.Command
	size    int
	work    int64
	reply   func(*pb.Reply)
	began   metering.Moment
}

type flight struct {
	proposals []proposal
	// land ends the wait for a refusal.
	land context.CancelFunc
}

// line is commands in the order they came.
type line struct {
	proposals []proposal
	bytes     int
	// work is counted only for a batch.
	work int64
}

// takeInto moves commands to a batch for as long as they fit.
func (l *line) takeInto(batch *line) {
	for len(l.proposals) > 0 && batch.work < fsm.EntryWork && (batch.bytes == 0 || batch.bytes+l.proposals[0].size <= batchBytes) {
		batch.push(l.proposals[0])
		batch.work += l.proposals[0].work
		l.bytes -= l.proposals[0].size
		l.proposals[0], l.proposals = proposal{}, l.proposals[1:]
	}
}

func (l *line) push(p proposal) { l.proposals, l.bytes = append(l.proposals, p), l.bytes+p.size }

// proposalQueue calls replies without its lock, since they may propose again.
type proposalQueue struct {
	// origin tells this process's batches from all others.
	origin uint64
	// changed is raised when there may be a batch to send.
	changed wake.Signal
	meter   *metering.Meter

	mu sync.Mutex
	// renewals go first: behind a backlog of writes, a healthy lease could expire.
	renewals, writes line
	lastID           uint64
	inFlight         map[uint64]flight
	// owedSince is when a batch was first sent with none applied since. It
	// outlives failed batches, unless their callers have stopped trying.
	owedSince, lastFailure time.Time
	closed                 bool
}

func (q *proposalQueue) init(origin uint64) {
	q.origin, q.changed, q.inFlight = origin, wake.NewSignal(), map[uint64]flight{}
}

// add follows session.Link's rules.
func (q *proposalQueue) add(ctx context.Context, command *logpb.Command, reply func(*pb.Reply)) {
	q.addWithWork(ctx, command, 0, reply)
}

// addWithWork is add for a command that fsm.Machine.Forecast expects to take a while.
func (q *proposalQueue) addWithWork(ctx context.Context, command *logpb.Command, work int64, reply func(*pb.Reply)) {
	p := proposal{ctx, command, command.SizeVT() + commandOverhead, work, reply, metering.Now()}
	line := &q.writes
	if session.IsRenewal(command.GetCall()) {
		line = &q.renewals
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		go reply(session.Retry(false, "the member is shutting down"))
	case p.size > maxCommandBytes:
		go reply(&pb.Reply{Error: pb.Errorf(pb.Code_CODE_TOO_LARGE, "the call is %d bytes, over the limit of %d", p.size, maxCommandBytes)})
	default:
		if !q.owedSince.IsZero() && q.waiting()+len(q.inFlight) == 0 && time.Since(q.lastFailure) > patience {
			q.owedSince = time.Time{}
		}
		line.push(p)
		q.changed.Raise()
	}
}

func (q *proposalQueue) waiting() int { return len(q.renewals.proposals) + len(q.writes.proposals) }

// take puts the next batch in flight. It returns nil if there is none, or no room.
func (q *proposalQueue) take(land context.CancelFunc) *logpb.Batch {
	var taken, abandoned []proposal
	defer func() { answerAll(abandoned, session.Retry(false, "the caller gave up")) }()
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.inFlight) >= maxBatchesInFlight {
		return nil
	}
	var next line
	q.renewals.takeInto(&next)
	q.writes.takeInto(&next)
	taken = next.proposals[:0]
	for _, p := range next.proposals {
		if p.ctx.Err() == nil {
			taken = append(taken, p)
		} else {
			abandoned = append(abandoned, p)
		}
	}
	if q.waiting() > 0 {
		q.changed.Raise()
	}
	if len(taken) == 0 {
		return nil
	}
	q.lastID++
	q.inFlight[q.lastID] = flight{taken, land}
	if q.owedSince.IsZero() {
		q.owedSince = time.Now()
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
	f, ok := q.inFlight[id]
	if !ok {
		return nil
	}
	f.land()
	delete(q.inFlight, id)
	if applied {
		q.owedSince = time.Time{}
		if len(q.inFlight) > 0 {
			q.owedSince = time.Now()
		}
	} else {
		q.lastFailure = time.Now()
	}
	if q.waiting() > 0 {
		q.changed.Raise()
	}
	return f.proposals
}

func (q *proposalQueue) resolve(result fsm.BatchResult) {
	if result.Origin == q.origin {
		now := metering.Now()
		for i, p := range q.remove(result.ID, true) {
			q.observe(p, now, result.Replies[i])
			p.reply(result.Replies[i])
		}
	}
}

func (q *proposalQueue) observe(p proposal, now metering.Moment, reply *pb.Reply) {
	switch call := p.command.GetCall(); {
	case session.IsRenewal(call):
		q.meter.Observe(request.Renewal, now-p.began, reply.GetError())
	case call.GetRequest() != nil:
		q.meter.Observe(request.Write, now-p.began, reply.GetError())
	}
}

func (q *proposalQueue) fail(id uint64, reason string) (commands int) {
	failed := q.remove(id, false)
	answerAll(failed, session.Retry(true, reason))
	return len(failed)
}

func (q *proposalQueue) failInFlight(reason string) {
	q.mu.Lock()
	var ids []uint64
	for id := range q.inFlight {
		ids = append(ids, id)
	}
	q.mu.Unlock()
	for _, id := range ids {
		q.fail(id, reason)
	}
}

func (q *proposalQueue) close() {
	q.mu.Lock()
	queued := slices.Concat(q.renewals.proposals, q.writes.proposals)
	q.renewals, q.writes, q.closed = line{}, line{}, true
	q.mu.Unlock()
	answerAll(queued, session.Retry(false, "the member is shutting down"))
}

// backlog returns how many commands are unanswered, and since when none was applied.
func (q *proposalQueue) backlog() (commands int, since time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	commands = q.waiting()
	for _, f := range q.inFlight {
		commands += len(f.proposals)
	}
	return commands, q.owedSince
}

func answerAll(proposals []proposal, reply *pb.Reply) {
	for _, p := range proposals {
		p.reply(reply)
	}
}

func (q *proposalQueue) isInFlight(id uint64) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	_, ok := q.inFlight[id]
	return ok
}
