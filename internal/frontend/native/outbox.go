package native

import (
	"context"
	"sync"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// A stream is not read while this much awaits sending; each reply counts
	// replyOverhead more than its size.
	maxUnsentBytes = 64 << 20
	replyOverhead  = 128
	// replyBatchBytes is passed only by a batch of one reply.
	replyBatchBytes = 1 << 20
	// A reply of less than this is never put off, since a refusal would save little.
	putOffBytes = 1 << 10
)

var errPutOff = pb.Errorf(pb.Code_CODE_BUSY, "clients have yet to take too many replies (--max-reply-bytes); try again later")

// outbox holds a stream's replies, so that neither Apply nor another client
// ever waits for this one to read.
type outbox struct {
	call            *clientport.Call
	filled, drained wake.Signal

	mu       sync.Mutex
	replies  []sizedReply
	bytes    int
	pongDue  bool
	expected int
	finished bool
	// idle means that the next reply will be taken at once. That one is not held
	// against the port, or one value for ten thousand clients would pass for ten thousand.
	idle bool
}

type sizedReply struct {
	reply      *pb.Reply
	size, held int
}

func newOutbox(call *clientport.Call) *outbox {
	return &outbox{call: call, filled: wake.NewSignal(), drained: wake.NewSignal(), idle: true}
}

func (o *outbox) update(change func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	change()
	o.filled.Raise()
}

// expect notes a call whose final reply is still to come.
func (o *outbox) expect() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.expected++
}

func (o *outbox) add(reply *pb.Reply) { o.put(reply, false) }

// addRead is add for the answer to a read, which the client can ask for again.
func (o *outbox) addRead(reply *pb.Reply) { o.put(reply, true) }

func (o *outbox) put(reply *pb.Reply, repeatable bool) {
	size, held := reply.SizeVT()+replyOverhead, 0
	o.update(func() {
		if !o.idle {
			if repeatable && size >= putOffBytes && o.call.PutOff() {
				reply = &pb.Reply{Id: reply.GetId(), Error: errPutOff}
				size = reply.SizeVT() + replyOverhead
			}
			held = o.call.Hold(size)
		}
		o.replies, o.bytes, o.idle = append(o.replies, sizedReply{reply, size, held}), o.bytes+size, false
		if reply.GetParkedRevision() == 0 {
			o.expected--
		}
	})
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
		o.idle = true
		o.mu.Unlock()
		o.filled.Wait(ctx)
		o.mu.Lock()
	}
	size, held := 0, 0
	for len(o.replies) > 0 && (size == 0 || size+o.replies[0].size <= replyBatchBytes) {
		replies, size, held = append(replies, o.replies[0].reply), size+o.replies[0].size, held+o.replies[0].held
		o.replies[0], o.replies = sizedReply{}, o.replies[1:]
	}
	o.call.Release(held)
	pong, o.pongDue, o.bytes, o.idle = o.pongDue, false, o.bytes-size, false
	o.drained.Raise()
	return replies, pong, true
}

// awaitRoom reports whether there was room for more replies before ctx ended.
func (o *outbox) awaitRoom(ctx context.Context) bool {
	for woken := false; ; woken = true {
		o.mu.Lock()
		room := o.bytes < maxUnsentBytes
		o.mu.Unlock()
		if room && woken {
			o.drained.Raise() // for the next who waits
		}
		if room || !o.drained.Wait(ctx) {
			return room
		}
	}
}
