package link

import (
	"context"
	"maps"
	"slices"

	"github.com/muster/muster/internal/api/session"
	pb "github.com/muster/muster/proto/muster/v1"
)

// batchBytes limits a batch, except that a larger call is sent in a batch of its own.
const batchBytes = 1 << 20

type call struct {
	message *pb.Call
	reply   func(*pb.Reply)
	sent    bool
	// unwatch stops watching the caller's context.
	unwatch func() bool
}

// callTable holds the calls that are waiting for a final reply. The link's lock guards it. Reply callbacks run without
// that lock.
type callTable struct {
	lastID uint64
	byID   map[uint64]*call
	// unsent has two queues of ids: renewals, which are sent first, and all other calls. Ids that are no longer in byID
	// are skipped.
	unsent  [2][]uint64
	cancels []uint64
	closed  bool
}

// Send implements session.Link. It takes ownership of the message.
func (l *Link) Send(ctx context.Context, message *pb.Call, reply func(*pb.Reply)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := &l.calls
	if t.closed {
		go reply(&pb.Reply{Error: errClosed})
		return
	}
	t.lastID++
	id := t.lastID
	message.Id = id
	c := &call{message: message, reply: reply, unwatch: func() bool { return true }}
	// A write with a sequence number must get its reply even if the caller gives up.
	if ctx.Done() != nil && (message.GetSequence() == 0 || l.current == nil) {
		c.unwatch = context.AfterFunc(ctx, func() { l.withdraw(id) })
	}
	queue := t.queueOf(message)
	t.byID[id] = c
	*queue = append(*queue, id)
	if l.current != nil {
		l.current.outgoing.Raise()
	}
}

// withdraw cancels a call whose context has ended, unless it is a write with a sequence number that was already sent.
func (l *Link) withdraw(id uint64) {
	l.mu.Lock()
	t := &l.calls
	c := t.byID[id]
	if c == nil || (c.sent && c.message.GetSequence() != 0) {
		l.mu.Unlock()
		return
	}
	delete(t.byID, id)
	if c.sent {
		t.cancels = append(t.cancels, id)
		l.current.outgoing.Raise()
	} else if queue := t.queueOf(c.message); len(*queue) > 2*len(t.byID) {
		*queue = slices.DeleteFunc(*queue, func(id uint64) bool { return t.byID[id] == nil })
	}
	l.mu.Unlock()
	c.reply(session.Retry(false, "the caller gave up"))
}

// fill moves unsent calls into a batch, and reports whether any are left.
func (t *callTable) fill(batch *pb.CallBatch) (more bool) {
	batch.Cancel, t.cancels = t.cancels, nil
	size := 0
	for i := range t.unsent {
		for queue := &t.unsent[i]; len(*queue) > 0; *queue = (*queue)[1:] {
			c := t.byID[(*queue)[0]]
			if c == nil {
				continue
			}
			if size += c.message.SizeVT(); size > batchBytes && len(batch.GetCalls()) > 0 {
				return true
			}
			batch.Calls = append(batch.Calls, c.message)
			c.sent = true
		}
	}
	return false
}

func (t *callTable) queueOf(message *pb.Call) *[]uint64 {
	if session.IsRenewal(message) {
		return &t.unsent[0]
	}
	return &t.unsent[1]
}

// match returns the call that a reply belongs to, if it is still wanted.
func (t *callTable) match(reply *pb.Reply) *call {
	c := t.byID[reply.GetId()]
	if c != nil && reply.GetParkedRevision() == 0 {
		c.unwatch()
		delete(t.byID, reply.GetId())
	}
	return c
}

type orphanedCalls []*call

func (t *callTable) drain() orphanedCalls {
	orphans := slices.Collect(maps.Values(t.byID))
	t.byID, t.unsent, t.cancels = map[uint64]*call{}, [2][]uint64{}, nil
	return orphans
}

func (orphans orphanedCalls) retry() {
	for _, c := range orphans {
		c.unwatch()
		c.reply(session.Retry(c.sent, "the connection to the member ended"))
	}
}
