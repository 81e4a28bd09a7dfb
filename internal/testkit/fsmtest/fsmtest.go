// Package fsmtest plays the log for tests of the state machine and of what sits
// directly on it.
package fsmtest

import (
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Applier is a machine, or the hub in front of one.
type Applier interface {
	Apply(index, term uint64, data []byte) (*fsm.Applied, error)
}

// Entry is what a Log has applied, for replay elsewhere.
type Entry struct {
	Index, Term uint64
	Data        []byte
}

// Log applies entries at once. Its exported fields shape the next one.
type Log struct {
	Version      uint32
	Term         uint64
	TimeMillis   int64
	HistoryLimit int64
	Quota        int64
	MaxLeases    int64
	Entries      []Entry
	// Session is the one that Write uses.
	Session *pb.Token

	t        require.TestingT
	target   Applier
	sequence uint64
}

// New begins a cluster's history and opens a session.
func New(t require.TestingT, target Applier) *Log { return NewAtVersion(t, target, fsm.MaxVersion) }

// NewAtVersion is New for a cluster that stays at a version until Log.Version is raised.
func NewAtVersion(t require.TestingT, target Applier, version uint32) *Log {
	l := &Log{t: t, target: target, Version: version, Term: 1}
	l.Append(&logpb.Entry{Incarnation: 0xC0FFEE})
	l.Session = l.Open()
	return l
}

// Resume is New for a machine that was restored at a position.
func Resume(t require.TestingT, target Applier, from fsm.Position, first *logpb.Entry) *Log {
	l := &Log{
		t: t, target: target, Version: fsm.MaxVersion, Term: 1,
		TimeMillis: from.TimeMillis, Entries: make([]Entry, from.Index),
	}
	l.Append(first)
	l.Session = l.Open()
	return l
}

// Append applies an entry as it is.
func (l *Log) Append(entry *logpb.Entry, calls ...*pb.Call) *fsm.Applied {
	batch := &logpb.Batch{}
	for _, call := range calls {
		batch.Commands = append(batch.Commands, &logpb.Command{Body: &logpb.Command_Call{Call: call}})
	}
	encoded, err := batch.MarshalVT()
	require.NoError(l.t, err)
	entry.Batches = [][]byte{encoded}
	data, err := fsm.EncodeEntry(l.Version, entry)
	require.NoError(l.t, err)
	index := uint64(len(l.Entries) + 1)
	l.Entries = append(l.Entries, Entry{index, l.Term, data})
	applied, err := l.target.Apply(index, l.Term, data)
	require.NoError(l.t, err)
	return applied
}

// Call applies calls in one stamped entry.
func (l *Log) Call(calls ...*pb.Call) []*pb.Reply {
	entry := &logpb.Entry{Stamp: &logpb.Stamp{Term: l.Term, TimeMs: l.TimeMillis}, HistoryLimitBytes: l.HistoryLimit}
	entry.QuotaBytes, entry.MaxLeases = l.Quota, l.MaxLeases
	return l.Append(entry, calls...).Batches[0].Replies
}

// Advance lets cluster time pass.
func (l *Log) Advance(millis int64) {
	l.TimeMillis += millis
	l.Call()
}

// Open opens a session.
func (l *Log) Open() *pb.Token {
	return l.Call(&pb.Call{Kind: pb.Call_KIND_OPEN_SESSION})[0].GetResponse().GetSession()
}

// Write applies requests in one entry, and returns the last one's reply.
func (l *Log) Write(requests ...*pb.Request) *pb.Reply {
	calls, acknowledged := []*pb.Call{}, l.sequence
	for _, req := range requests {
		l.sequence++
		call := &pb.Call{Request: req, Session: l.Session, Sequence: l.sequence, Acknowledged: acknowledged}
		calls = append(calls, call)
	}
	return l.Call(calls...)[len(calls)-1]
}

// Must is Write for requests of which the last has to succeed.
func (l *Log) Must(requests ...*pb.Request) *pb.Response {
	reply := l.Write(requests...)
	require.Nil(l.t, reply.GetError())
	return reply.GetResponse()
}
