package watch_test

import (
	"bytes"
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/bubble"
	"github.com/muster/muster/internal/testkit/fsmtest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/watch"
)

// bench is a hub in a synctest bubble, where "still blocked" can be known.
type bench struct {
	*testing.T
	machine *fsm.Machine
	hub     *watch.Hub
	log     *fsmtest.Log
}

func run(t *testing.T, test func(b bench)) {
	bubble.Test(t, func(t *testing.T) { test(newBench(t)) })
}

func newBench(t *testing.T) bench {
	machine := fsm.New()
	hub := watch.NewHub(machine)
	return bench{t, machine, hub, fsmtest.New(t, applier{machine, hub})}
}

// applier tells the hub of each entry, as a member does.
type applier struct {
	machine *fsm.Machine
	hub     *watch.Hub
}

func (a applier) Apply(index, term uint64, data []byte) (*fsm.Applied, error) {
	applied, err := a.machine.Apply(index, term, data)
	if err == nil {
		a.hub.Applied(applied)
	}
	return applied, err
}

func put(key, value string) *pb.Request { return ops.Batch(ops.Put([]byte(key), []byte(value), 0)) }
func del(key string) *pb.Request        { return ops.Batch(ops.Delete([]byte(key))) }

func keys(names ...string) (keys [][]byte) {
	for _, name := range names {
		keys = append(keys, []byte(name))
	}
	return keys
}

// wait returns a function that gives the response, or nil while there is none.
func (b bench) wait(wait *pb.Wait) func() *pb.Response {
	responses := make(chan *pb.Response, 1)
	go func() {
		response, _ := b.hub.Wait(b.Context(), ops.Wait(wait), b.machine.Guard(nil, nil), func(int64) {})
		responses <- response
	}()
	synctest.Wait()
	return func() *pb.Response {
		if synctest.Wait(); len(responses) == 0 {
			return nil
		}
		return <-responses
	}
}

// skipBySnapshot brings in writes whose entries this hub never sees.
func (b bench) skipBySnapshot(requests ...*pb.Request) {
	ahead := newBench(b.T)
	for _, req := range requests {
		ahead.log.Must(req)
	}
	var saved bytes.Buffer
	require.NoError(b, ahead.machine.Snapshot().Save(&saved))
	require.NoError(b, b.machine.Restore(&saved))
	b.hub.Restored()
}

func (b bench) watch(req *pb.WatchRequest) *watch.Watcher {
	watcher, _, err := b.hub.Watch(b.Context(), req, b.machine.Guard(nil, nil))
	require.Nil(b, err)
	return watcher
}

// drain returns the events up to the present, as "key@revision".
func (b bench) drain(watcher *watch.Watcher) (events []string) {
	watcher.RequestProgress()
	for covered := int64(0); ; {
		response, err := watcher.Next(b.Context())
		require.Nil(b, err)
		for _, event := range response.GetEvents() {
			require.Greater(b, event.GetKv().GetModRevision(), covered, "a revision was split or repeated")
			events = append(events, fmt.Sprintf("%s@%d", event.GetKv().GetKey(), event.GetKv().GetModRevision()))
		}
		if covered = response.GetRevision(); len(response.GetEvents()) == 0 {
			require.Equal(b, b.machine.History().Revision, covered)
			return events
		}
	}
}

func TestAKeyCountsOnceSeen(t *testing.T) {
	run(t, func(b bench) {
		result := b.wait(&pb.Wait{Keys: keys("a", "b", "a"), ReturnValues: true})
		b.log.Must(put("a", "first"), put("a", "second"), del("a"))
		require.Nil(b, result())
		b.log.Must(put("b", ""))
		require.Equal(b, "first", string(result().GetWait().GetKvs()[2].GetValue()))
	})
}

func TestAResumedWaitSeesWhatCameAndWent(t *testing.T) {
	run(t, func(b bench) {
		gone := b.log.Must(put("a", ""), del("a")).GetRevision()
		require.NotNil(b, b.wait(&pb.Wait{Keys: keys("a"), SinceRevision: gone - 1})())
		require.Nil(b, b.wait(&pb.Wait{Keys: keys("a"), SinceRevision: gone})())
		require.Nil(b, b.wait(&pb.Wait{Keys: keys("a")})())
	})
}

func TestWaitsAndWatchesOutliveASnapshot(t *testing.T) {
	run(t, func(b bench) {
		met, unmet := b.wait(&pb.Wait{Keys: keys("a", "b")}), b.wait(&pb.Wait{Keys: keys("c")})
		watcher := b.watch(&pb.WatchRequest{Key: []byte("a")})
		b.skipBySnapshot(put("a", ""), del("a"), put("b", ""))
		require.NotNil(b, met())
		require.Nil(b, unmet())
		require.Equal(b, []string{"a@2", "a@3"}, b.drain(watcher))
	})
}

func TestCountersWakeEachAtItsOwnSize(t *testing.T) {
	run(t, func(b bench) {
		three, two := b.wait(&pb.Wait{Keys: keys("n"), AtLeast: new(int64(3))}), b.wait(&pb.Wait{Keys: keys("n"), AtLeast: new(int64(2))})
		plain := b.wait(&pb.Wait{Keys: keys("n")})
		for _, woken := range []func() *pb.Response{plain, two, three} {
			require.Nil(b, three())
			b.log.Must(ops.Batch(ops.Add([]byte("n"), 1, pb.AddOp_ENCODING_DECIMAL)))
			require.NotNil(b, woken())
		}
	})
}

func TestAPushWakesTheOldestWaiterOnly(t *testing.T) {
	run(t, func(b bench) {
		forKey := b.wait(&pb.Wait{Keys: keys("q")})
		first, second := b.wait(&pb.Wait{Keys: keys("q"), Queues: true}), b.wait(&pb.Wait{Keys: keys("q"), Queues: true})
		b.log.Must(ops.Batch(ops.Push([]byte("q"), nil)))
		require.NotNil(b, first())
		require.Nil(b, second())
		require.Nil(b, forKey())
	})
}

func TestAnItemThatNobodyPopsWakesTheNextInLine(t *testing.T) {
	run(t, func(b bench) {
		wait := &pb.Wait{Keys: keys("q"), Queues: true}
		_, second, third := b.wait(wait), b.wait(wait), b.wait(wait)
		b.log.Must(ops.Batch(ops.Push([]byte("q"), nil)))
		time.Sleep(time.Second) // of the test's own clock
		require.NotNil(b, second())
		b.log.Must(ops.Batch(ops.Pop([]byte("q"))))
		time.Sleep(time.Hour)
		require.Nil(b, third())
	})
}

func TestWhoeverLeavesIsForgotten(t *testing.T) {
	run(t, func(b bench) {
		ctx, cancel := context.WithCancel(b.Context())
		go func() {
			_, _ = b.hub.Wait(ctx, ops.Wait(&pb.Wait{Keys: keys("p/a", "q")}), b.machine.Guard(nil, nil), func(int64) {})
		}()
		_, _, err := b.hub.Watch(ctx, &pb.WatchRequest{Prefix: []byte("p"), End: []byte{0}}, b.machine.Guard(nil, nil))
		require.Nil(b, err)
		synctest.Wait()
		require.Equal(b, "a", string(b.hub.Blocked([]byte("p"), 0).GetBlocked()[0].GetKey()))
		cancel()
		synctest.Wait()
		watchers, parked := b.hub.Counts()
		require.Zero(b, watchers+parked+int(b.hub.Blocked(nil, 0).GetTotal()))
	})
}

func TestWatchesSelectTheirKeysAndStart(t *testing.T) {
	run(t, func(b bench) {
		b.log.Must(put("trial1/a", ""))
		cases := map[*watch.Watcher][]string{
			b.watch(&pb.WatchRequest{Prefix: []byte("trial1"), End: []byte{0}}):                   {"b@4"},
			b.watch(&pb.WatchRequest{Prefix: []byte("trial1"), End: []byte{0}, StartRevision: 1}): {"a@2", "b@4"},
			b.watch(&pb.WatchRequest{Key: []byte("trial1/b"), End: []byte("trial10/b")}):          {"trial10/a@3", "trial1/b@4"},
			b.watch(&pb.WatchRequest{End: []byte{0}, StartRevision: 5}):                           {"z@5"},
			b.watch(&pb.WatchRequest{Key: []byte("trial1")}):                                      nil,
		}
		b.log.Must(put("trial10/a", ""), put("trial1/b", ""), put("z", ""))
		for watcher, want := range cases {
			require.Equal(b, want, b.drain(watcher))
		}
	})
}

func TestCatchingUpNeverSplitsARevision(t *testing.T) {
	run(t, func(b bench) {
		watcher, value := b.watch(&pb.WatchRequest{End: []byte{0}}), make([]byte, 400<<10)
		for range 10 {
			b.log.Must(ops.Batch(ops.Put([]byte("a"), value, 0), ops.Put([]byte("b"), value, 0)))
		}
		require.Len(b, b.drain(watcher), 20)
	})
}

func TestCompactionOvertakesOnlyWatchersWithUnreadEvents(t *testing.T) {
	run(t, func(b bench) {
		quiet, slow := b.watch(&pb.WatchRequest{Key: []byte("quiet")}), b.watch(&pb.WatchRequest{Key: []byte("busy")})
		b.log.HistoryLimit = 2000
		for range 100 {
			b.log.Must(put("busy", ""))
		}
		progress, err := quiet.Next(b.Context())
		require.Nil(b, err)
		require.EqualValues(b, 101, progress.GetRevision(), "progress comes unasked")
		b.log.Must(put("quiet", ""))
		require.Equal(b, []string{"quiet@102"}, b.drain(quiet))

		_, err = slow.Next(b.Context())
		require.Equal(b, pb.Code_CODE_COMPACTED, err.GetCode())
		require.Equal(b, b.machine.History().Compacted, err.GetOldestRevision())
	})
}
