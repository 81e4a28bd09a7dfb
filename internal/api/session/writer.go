package session

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// windowBytes bounds the writes in flight. Each counts as at least minWriteBytes, so there are at most 32,768.
	windowBytes   = 128 << 20
	minWriteBytes = 4 << 10
	// Results of this size are acknowledged even if no write follows.
	idleAcknowledgeBytes = 64 << 10
)

// Writer applies each write exactly once, in the order in which the writes were started.
//
// It pipelines writes. When one must be retried, it stops sending, waits for the replies to those in flight, and then
// resends the unanswered ones in order.
type Writer struct {
	link   Link
	window *semaphore.Weighted

	// mu is held while sending, which keeps the order.
	mu    sync.Mutex
	token *pb.Token
	// queue starts at the oldest unanswered write. The writes before queue[sent] have been sent since the last restart.
	queue                      []*write
	sent                       int
	inFlight                   int
	lastSequence, acknowledged uint64
	unacknowledgedBytes        int
	// While draining is set, nothing is sent until no call is in flight.
	draining, expired, closed bool
	failures                  int
}

type write struct {
	ctx context.Context
	// req is nil once the caller has given up. A no-op then uses up the sequence number.
	req      *pb.Request
	weight   int64
	sequence uint64
	// ambiguous is set if an attempt may have been applied although no reply arrived.
	ambiguous bool
	reply     *pb.Reply
	done      chan struct{}
}

// NewWriter returns a writer, which opens its session at the first write.
func NewWriter(link Link) *Writer {
	return &Writer{link: link, window: semaphore.NewWeighted(windowBytes)}
}

// Start implements backend.Backend's Start for a valid write. The write is abandoned when ctx or limit ends.
func (w *Writer) Start(ctx, limit context.Context, req *pb.Request) (wait func() (*pb.Response, error)) {
	interrupted := func(outcomeUnknown bool) error {
		return backend.Interrupted(wake.Ended(ctx, limit), w.link.Trouble(), outcomeUnknown)
	}
	wr := &write{ctx: ctx, req: req, weight: int64(max(req.SizeVT(), minWriteBytes)), done: make(chan struct{})}
	if !w.admit(ctx, limit, wr.weight) {
		return backend.Failed(interrupted(false))
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		w.window.Release(wr.weight)
		return backend.Failed(closedError(false))
	}
	w.queue = append(w.queue, wr)
	w.pump()
	return func() (*pb.Response, error) {
		select {
		case <-wr.done:
		case <-ctx.Done():
		case <-limit.Done():
		}
		select {
		case <-wr.done:
		default:
			if w.abandon(wr) {
				return nil, interrupted(true)
			}
		}
		if wr.reply.GetResponse() == nil && wr.reply.GetError() == nil { // a no-op was applied in its place
			if ctx.Err() == nil && limit.Err() == nil {
				return nil, pb.Errorf(pb.Code_CODE_CONFLICT,
					"a member refused the write, and its reason was lost with the connection; nothing was changed")
			}
			return nil, interrupted(false)
		}
		return backend.Result(wr.reply)
	}
}

func (w *Writer) admit(ctx, limit context.Context, weight int64) bool {
	if ctx.Err() == nil && w.window.TryAcquire(weight) {
		return true
	}
	ctx, release := wake.Either(ctx, limit)
	defer release()
	return w.window.Acquire(ctx, weight) == nil
}

func closedError(outcomeUnknown bool) *pb.Error {
	return &pb.Error{
		Code: pb.Code_CODE_CLOSED, Message: "closed before the write was answered", OutcomeUnknown: outcomeUnknown,
	}
}

// abandon gives up on a write. It reports whether the write has been sent and so may still be applied.
func (w *Writer) abandon(wr *write) (outcomeUnknown bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	wr.req = nil
	if wr.sequence == 0 {
		wr.resolve(&pb.Reply{})
		w.trim()
	}
	return wr.reply == nil
}

func (wr *write) resolve(reply *pb.Reply) {
	if wr.reply == nil {
		wr.reply = reply
		close(wr.done)
	}
}

func (w *Writer) pump() {
	if w.draining || w.closed || w.sent == len(w.queue) {
		return
	}
	if w.token == nil {
		w.open()
		return
	}
	for ; w.sent < len(w.queue); w.sent++ {
		if wr := w.queue[w.sent]; wr.reply == nil {
			w.send(wr)
		}
	}
}

func (w *Writer) open() {
	w.inFlight++
	w.draining = true
	// Opening a session needs authentication, so use the credential of the first write.
	credential := w.queue[0].req.GetCredential()
	call := &pb.Call{Kind: pb.Call_KIND_OPEN_SESSION}
	if credential != "" {
		call.Request = &pb.Request{Credential: credential}
	}
	w.link.Send(context.Background(), call, func(reply *pb.Reply) {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.token = reply.GetResponse().GetSession(); w.token != nil {
			w.failures = 0
		} else if reply.GetError() != nil && !retryable(reply) {
			// Without a session, no write has been sent that could have been applied.
			for _, wr := range w.queue {
				if wr.req.GetCredential() == credential {
					wr.resolve(reply)
				}
			}
			w.failures = 0
			w.trim()
		}
		w.callFinished()
	})
}

func (w *Writer) send(wr *write) {
	if wr.sequence == 0 {
		w.lastSequence++
		wr.sequence = w.lastSequence
	}
	ctx := wr.ctx
	if wr.req == nil || ctx.Err() != nil {
		wr.req, ctx = nil, context.Background()
	}
	call := &pb.Call{Request: wr.req, Session: w.token, Sequence: wr.sequence, Acknowledged: w.acknowledged}
	w.inFlight++
	w.link.Send(ctx, call, func(reply *pb.Reply) { w.answered(wr, reply) })
}

func (w *Writer) answered(wr *write, reply *pb.Reply) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case retryable(reply):
		wr.ambiguous = wr.ambiguous || reply.GetError().GetOutcomeUnknown()
		w.draining = true
	case reply.GetError().GetCode() == pb.Code_CODE_SESSION_EXPIRED:
		w.draining, w.expired = true, true
	default:
		w.failures = 0
		w.unacknowledgedBytes += reply.SizeVT()
		wr.resolve(reply)
		w.trim()
	}
	w.callFinished()
}

// trim removes answered writes from the front of the queue, which acknowledges their results.
func (w *Writer) trim() {
	for len(w.queue) > 0 && w.queue[0].reply != nil {
		w.acknowledged = max(w.acknowledged, w.queue[0].sequence)
		w.window.Release(w.queue[0].weight)
		w.queue[0] = nil
		w.queue = w.queue[1:]
		w.sent = max(w.sent-1, 0)
	}
}

func (w *Writer) callFinished() {
	if w.inFlight--; w.inFlight > 0 || w.closed {
		return
	}
	switch {
	case w.draining:
		w.failures++
		time.AfterFunc(wake.Backoff(w.failures, maxPause), w.restart)
	case w.unacknowledgedBytes >= idleAcknowledgeBytes:
		w.unacknowledgedBytes = 0
		w.link.Send(context.Background(), &pb.Call{Session: w.token, Acknowledged: w.acknowledged}, func(*pb.Reply) {})
	}
}

func (w *Writer) restart() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.expired {
		w.forgetSession()
	}
	w.draining = false
	w.sent = 0
	w.pump()
}

// forgetSession prepares for a new session. Writes that are known not to have been applied move to it. The others fail
// with an unknown outcome, because their results expired with the old session.
func (w *Writer) forgetSession() {
	for _, wr := range w.queue {
		if wr.ambiguous {
			wr.resolve(&pb.Reply{Error: &pb.Error{
				Code: pb.Code_CODE_SESSION_EXPIRED, Message: "the session expired before the write was answered",
				OutcomeUnknown: true,
			}})
		} else if wr.req == nil {
			wr.resolve(&pb.Reply{})
		}
		wr.sequence = 0
	}
	w.trim()
	w.token, w.expired = nil, false
	w.lastSequence, w.acknowledged = 0, 0
}

// Close fails the unanswered writes and, until ctx ends, tries to end the session.
func (w *Writer) Close(ctx context.Context) {
	w.mu.Lock()
	token := w.token
	w.closed = true
	w.token = nil
	for _, wr := range w.queue {
		wr.resolve(&pb.Reply{Error: closedError(wr.sequence != 0)})
	}
	w.trim()
	w.mu.Unlock()
	if token != nil && w.link.Trouble() == nil {
		replies := make(chan *pb.Reply, 1)
		w.link.Send(ctx, &pb.Call{Kind: pb.Call_KIND_CLOSE_SESSION, Session: token}, func(reply *pb.Reply) {
			replies <- reply
		})
		receive(ctx, replies)
	}
}
