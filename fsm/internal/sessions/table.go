// Package sessions gives writes exactly-once semantics. It applies each session's writes once, in the order of their
// sequence numbers, and keeps each result for retries until the sender acknowledges it.
package sessions

import (
	"container/list"

	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// IdleMillis is how long an unused session lasts. Sessions alone do not make the leader advance cluster time: an
	// idle cluster gains no sessions, so it need not expire any.
	IdleMillis = 10 * 60 * 1000
	// At MaxSessions, opening a session evicts the least recently used one.
	MaxSessions = 1 << 20
)

type session struct {
	serial uint64
	// secret is known only to the session's owner. It is needed because serials are easy to guess.
	secret uint64
	// results[i] belongs to sequence number acknowledged+1+i.
	acknowledged uint64
	results      []result
	bytes        int
	usedAt       int64
	fence        *pb.Token
}

type result struct {
	reply *pb.Reply
	bytes int
}

func (s *session) next() uint64 { return s.acknowledged + uint64(len(s.results)) + 1 }

// Table is not safe for concurrent use.
type Table struct {
	bySerial map[uint64]*list.Element
	// byUse holds the sessions, least recently used first.
	byUse list.List
	bytes int
}

func NewTable() *Table { return &Table{bySerial: map[uint64]*list.Element{}} }

func (t *Table) Len() int { return len(t.bySerial) }

func sessionOf(element *list.Element) *session { return element.Value.(*session) }

func (t *Table) Open(serial, secret uint64, now int64) {
	if t.Len() >= MaxSessions {
		t.Close(sessionOf(t.byUse.Front()).serial)
	}
	t.bySerial[serial] = t.byUse.PushBack(&session{serial: serial, secret: secret, usedAt: now})
}

func (t *Table) Close(serial uint64) {
	if element, ok := t.bySerial[serial]; ok {
		t.bytes -= sessionOf(element).bytes
		t.byUse.Remove(element)
		delete(t.bySerial, serial)
	}
}

// Expire ends idle sessions, except those that last wrote in a round that is still live.
func (t *Table) Expire(now int64, live func(fence *pb.Token) bool) {
	for oldest := t.byUse.Front(); oldest != nil; oldest = t.byUse.Front() {
		if now-sessionOf(oldest).usedAt < IdleMillis {
			return
		}
		if s := sessionOf(oldest); s.fence != nil && live(s.fence) {
			s.usedAt = now
			t.byUse.MoveToBack(oldest)
		} else {
			t.Close(s.serial)
		}
	}
}

func errorReply(code pb.Code, format string, args ...any) *pb.Reply {
	return &pb.Reply{Error: pb.Errorf(code, format, args...)}
}

// Run calls apply if the call has its session's next sequence number. Otherwise it returns the kept result or an error.
// If apply returns BUSY, the sequence number stays unused.
func (t *Table) Run(call *pb.Call, secret uint64, now int64, apply func(*pb.Request) *pb.Reply) *pb.Reply {
	element, ok := t.bySerial[call.GetSession().GetSerial()]
	if !ok || sessionOf(element).secret != secret {
		return errorReply(pb.Code_CODE_SESSION_EXPIRED, "the session has expired")
	}
	s := sessionOf(element)
	if call.GetKind() == pb.Call_KIND_CLOSE_SESSION {
		t.Close(s.serial)
		return &pb.Reply{}
	}
	s.usedAt = now
	t.byUse.MoveToBack(element)
	t.acknowledge(s, call.GetAcknowledged())

	sequence := call.GetSequence()
	req := call.GetRequest()
	switch {
	case sequence == 0:
		return &pb.Reply{}
	case sequence <= s.acknowledged:
		return errorReply(pb.Code_CODE_RESULT_LOST,
			"write %d was applied, and its result acknowledged and forgotten", sequence)
	case sequence < s.next():
		return s.results[sequence-s.acknowledged-1].reply
	case sequence > s.next():
		return errorReply(pb.Code_CODE_RETRY, "write %d came before write %d", sequence, s.next())
	case t.overBudget(s, req):
		return errorReply(pb.Code_CODE_BUSY, "too many results await acknowledgement")
	}
	reply := &pb.Reply{}
	if req != nil {
		if reply = apply(req); reply.GetError().GetCode() == pb.Code_CODE_BUSY {
			return reply
		}
		if req.GetFence() != nil {
			s.fence = req.GetFence()
		}
	}
	t.keep(s, resultForRetry(req, reply))
	return reply
}

func (t *Table) keep(s *session, r result) {
	s.results = append(s.results, r)
	s.bytes += r.bytes
	t.bytes += r.bytes
}

func (t *Table) acknowledge(s *session, upTo uint64) {
	for ; s.acknowledged < upTo && len(s.results) > 0; s.acknowledged++ {
		s.bytes -= s.results[0].bytes
		t.bytes -= s.results[0].bytes
		s.results[0] = result{}
		s.results = s.results[1:]
	}
}
