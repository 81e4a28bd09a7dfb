package session_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/testkit/bubble"
	"github.com/muster/muster/internal/testkit/fsmtest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// cruelLink leads to a real state machine. It loses calls and replies, delivers
// old calls again, and ends sessions.
type cruelLink struct {
	random        *rand.Rand
	log           *fsmtest.Log
	endsSessions  bool
	mu            sync.Mutex
	queue         []queuedCall
	callerGivesUp func()
}

type queuedCall struct {
	call  *pb.Call
	reply func(*pb.Reply)
}

func (l *cruelLink) Trouble() *pb.Error { return nil }

func (l *cruelLink) Send(_ context.Context, call *pb.Call, reply func(*pb.Reply)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queue = append(l.queue, queuedCall{call, reply})
}

func (l *cruelLink) deliver() {
	l.mu.Lock()
	queue := l.queue
	l.queue = nil
	l.mu.Unlock()
	for _, q := range queue {
		switch l.random.IntN(24) {
		case 0:
			q.reply(session.Retry(l.random.IntN(2) == 0, "call lost"))
			continue
		case 1:
			l.log.Call(q.call)
			q.reply(session.Retry(true, "reply lost"))
			// Only a call whose outcome was reported unknown can turn up again.
			defer l.log.Call(q.call)
			continue
		case 2:
			if l.endsSessions {
				l.log.Call(&pb.Call{Kind: pb.Call_KIND_CLOSE_SESSION, Session: q.call.GetSession()})
			}
		case 3:
			l.callerGivesUp()
			synctest.Wait()
		}
		q.reply(l.log.Call(q.call)[0])
	}
}

func TestWritesApplyOnceInOrderOrReportAnUnknownOutcome(t *testing.T) {
	outcomes := map[string]int{}
	for seed := range uint64(60) {
		bubble.Test(t, func(t *testing.T) {
			machine := fsm.New()
			link := &cruelLink{random: rand.New(rand.NewPCG(seed, 0)), log: fsmtest.New(t, machine), endsSessions: seed%2 == 1}
			writer := session.NewWriter(link)

			const writes = 40
			failures, cancels := make([]error, writes), []context.CancelFunc{}
			link.callerGivesUp = func() { cancels[link.random.IntN(len(cancels))]() }
			var callers sync.WaitGroup
			for i := range writes {
				ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
				cancels = append(cancels, cancel)
				wait := writer.Start(ctx, t.Context(), ops.Batch(ops.Append([]byte("k"), fmt.Appendf(nil, "<%02d>", i))))
				callers.Go(func() { _, failures[i] = wait() })
				if link.random.IntN(4) == 0 {
					link.deliver()
				}
			}
			for range 300 {
				time.Sleep(time.Second) // of the test's own clock
				link.deliver()
			}
			callers.Wait()

			response, _, _ := machine.Read(ops.Batch(ops.Get([]byte("k"))))
			value, last := string(ops.Found(ops.First(response)).GetValue()), -1
			for i, err := range failures {
				require.NotErrorIs(t, err, context.DeadlineExceeded, "seed %d: write %d was never answered", seed, i)
				mark := fmt.Sprintf("<%02d>", i)
				switch count := strings.Count(value, mark); {
				case err == nil:
					outcomes["applied"]++
					require.Equal(t, 1, count, "seed %d: %s in %s", seed, mark, value)
				case pb.AsError(err).GetOutcomeUnknown():
					outcomes["unknown: "+pb.AsError(err).GetCode().String()]++
					require.LessOrEqual(t, count, 1, "seed %d: %s in %s", seed, mark, value)
				default:
					outcomes["not applied"]++
					require.Zero(t, count, "seed %d: %s in %s after %v", seed, mark, value, err)
				}
				if at := strings.Index(value, mark); at >= 0 {
					require.Greater(t, at, last, "seed %d: %s", seed, value)
					last = at
				}
			}
		})
	}
	require.Len(t, outcomes, 4, "the seeds must reach every outcome: %v", outcomes)
}

// scriptedLink answers each call with the next list of replies.
type scriptedLink struct {
	script [][]*pb.Reply
	calls  []*pb.Call
}

func (l *scriptedLink) Trouble() *pb.Error { return pb.Errorf(pb.Code_CODE_NO_QUORUM, "b is missing") }

func (l *scriptedLink) Send(_ context.Context, call *pb.Call, reply func(*pb.Reply)) {
	if l.calls = append(l.calls, call); len(l.calls) > len(l.script) {
		return
	}
	replies := l.script[len(l.calls)-1]
	go func() {
		for _, r := range replies {
			reply(r)
		}
	}()
}

func TestAWaitResumesFromWhereItParked(t *testing.T) {
	link := &scriptedLink{script: [][]*pb.Reply{
		{session.Retry(true, "gone"), {ParkedRevision: 5}},
		{{ParkedRevision: 7}, session.Retry(true, "gone")},
		{{ParkedRevision: 7}, {Response: &pb.Response{Revision: 9}}},
	}}
	response, err := session.Repeat(t.Context(), link, ops.Wait(&pb.Wait{Keys: [][]byte{[]byte("k")}, Waiter: "host"}))
	require.NoError(t, err)
	require.EqualValues(t, 9, response.GetRevision())
	resumed := link.calls[2].GetRequest().GetWait()
	require.Equal(t, []any{int64(7), "host", 1}, []any{resumed.GetSinceRevision(), resumed.GetWaiter(), len(resumed.GetKeys())})
}

func TestAWriteThatNeverLeftIsKnownNotApplied(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, err := session.NewWriter(&scriptedLink{}).Start(t.Context(), ctx, ops.Batch(ops.Delete([]byte("k"))))()
	require.EqualError(t, err, "b is missing")
	require.ErrorIs(t, err, context.DeadlineExceeded)
}
