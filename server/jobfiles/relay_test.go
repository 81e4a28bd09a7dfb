package jobfiles

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// slowAgent answers pings at once, and reads with its name after a delay.
type slowAgent struct {
	ctx     context.Context
	name    string
	delay   time.Duration
	answers chan *pb.RelayedAnswer
	silent  atomic.Bool
	reads   atomic.Int32
}

func (w *world) attach(member int, name string, delay time.Duration) *slowAgent {
	a := &slowAgent{ctx: w.t.Context(), name: name, delay: delay, answers: make(chan *pb.RelayedAnswer, 1000)}
	go func() { _ = w.services[member].Attach(a.ctx, "node", a) }()
	synctest.Wait()
	return a
}

func (a *slowAgent) Send(relayed *pb.RelayedQuery) error {
	var delay time.Duration
	if relayed.GetQuery().GetRead() != nil {
		delay = a.delay
		a.reads.Add(1)
	}
	go func() {
		if wake.After(a.ctx, delay) && !a.silent.Load() {
			a.answers <- &pb.RelayedAnswer{Id: relayed.GetId(), Answer: &pb.FileAnswer{Data: []byte(a.name)}}
		}
	}()
	return nil
}

func (a *slowAgent) Recv() (*pb.RelayedAnswer, error) {
	select {
	case answer := <-a.answers:
		return answer, nil
	case <-a.ctx.Done():
		return nil, a.ctx.Err()
	}
}

func (w *world) read(member int) (string, error) {
	answer, err := w.services[member].Query(w.t.Context(), &pb.FileQuery{Node: "node", Query: &pb.FileQuery_Read{Read: &pb.ReadFile{}}})
	return string(answer.GetData()), err
}

func TestAnAgentIsFoundAgainWhenItsOldConnectionFallsSilent(t *testing.T) {
	for asker := range 3 {
		inWorld(t, func(t *testing.T, w *world) {
			_, err := w.read(asker)
			assert.True(t, isAway(err), err)
			old := w.attach(0, "old", 0)
			got, err := w.read(asker)
			require.NoError(t, err)
			assert.Equal(t, "old", got)

			old.silent.Store(true)
			w.attach(1, "new", 0)
			began := time.Now()
			got, err = w.read(asker)
			require.NoError(t, err)
			assert.Equal(t, "new", got)
			assert.Equal(t, pingAfter+pingTimeout, time.Since(began))
		})
	}
}

func TestASlowAgentIsWaitedForAndNotFlooded(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		a := w.attach(0, "slow", answerTimeout/3)
		outcomes := make(chan error)
		for i := range 2 * maxAgentQueries {
			go func() {
				_, err := w.read(i % 3)
				outcomes <- err
			}()
		}
		synctest.Wait()
		assert.EqualValues(t, maxAgentQueries, a.reads.Load())
		for range 2 * maxAgentQueries {
			assert.NoError(t, <-outcomes)
		}
	})
}
