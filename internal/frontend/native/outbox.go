package native

import (
	"context"
	"sync"

	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// A stream is not read while maxUnsentBytes await sending, or maxRelayed writes await their answers.
	maxUnsentBytes = 8 << 20
	maxRelayed     = 1 << 16
	// replyOverhead is about the memory of a reply that has no keys or values.
	replyOverhead = 512
	// replyBatchBytes is passed only by a batch of one reply.
	replyBatchBytes = 1 << 20
)

// outbox holds a stream's replies, so that neither Apply nor another client
// ever waits for this one to read.
type outbox struct {
	filled, drained wake.Signal

	mu      sync.Mutex
	replies []queuedReply
	bytes   int
	// expected counts the calls whose final reply is still to come, and relayed the writes among them.
	expected, relayed int
	pongDue, finished bool
}

type queuedReply struct {
	reply *pb.Reply
	// counted is its part of the outbox's bytes.
	counted int
}

func newOutbox() *outbox { return &outbox{filled: wake.NewSignal(), drained: wake.NewSignal()} }

func (o *outbox) update(change func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	change()
	o.filled.Raise()
}

// expect notes a call whose final reply is still to come.
func (o *outbox) expect(relayed bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.expected++; relayed {
		o.relayed++
	}
}

// addRelayed queues the reply to a write. It runs in the Apply goroutine, so it measures nothing.
func (o *outbox) addRelayed(reply *pb.Reply) {
	o.update(func() {
		o.push(reply, replyOverhead)
		o.relayed--
	})
}

// add queues any other reply.
func (o *outbox) add(reply *pb.Reply) {
	size := replyOverhead + reply.SizeVT()
	for _, result := range reply.GetResponse().GetTxn().GetResults() {
		size += len(result.GetKvs()) * request.ReplyKeyBytes
	}
	o.update(func() { o.push(reply, size) })
}

func (o *outbox) push(reply *pb.Reply, counted int) {
	o.replies = append(o.replies, queuedReply{reply, counted})
	o.bytes += counted
	if reply.GetParkedRevision() == 0 {
		o.expected--
	}
}

func (o *outbox) pong() { o.update(func() { o.pongDue = true }) }

// finish notes that no more calls will come.
func (o *outbox) finish() { o.update(func() { o.finished = true }) }

// take waits for something to send. more is false once ctx ends or all is sent.
func (o *outbox) take(ctx context.Context) (replies []*pb.Reply, pong, more bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.replies) == 0 && !o.pongDue {
		if ctx.Err() != nil || (o.finished && o.expected == 0) {
			return nil, false, false
		}
		o.mu.Unlock()
		o.filled.Wait(ctx)
		o.mu.Lock()
	}
	// Others only append, so these can be measured without the lock, for which Apply would wait.
	queued, size, counted := o.replies, 0, 0
	o.mu.Unlock()
	for _, next := range queued {
		if size += next.reply.SizeVT(); size > replyBatchBytes && len(replies) > 0 {
			break
		}
		replies = append(replies, next.reply)
		counted += next.counted
	}
	o.mu.Lock()
	clear(o.replies[:len(replies)])
	o.replies = o.replies[len(replies):]
	o.bytes -= counted
	pong, o.pongDue = o.pongDue, false
	o.drained.Raise()
	return replies, pong, true
}

// awaitRoom reports whether there was room for more replies before ctx ended.
func (o *outbox) awaitRoom(ctx context.Context) bool {
	for woken := false; ; woken = true {
		o.mu.Lock()
		room := o.bytes < maxUnsentBytes && o.relayed < maxRelayed
		o.mu.Unlock()
		if room && woken {
			o.drained.Raise() // for the next who waits
		}
		if room || !o.drained.Wait(ctx) {
			return room
		}
	}
}
