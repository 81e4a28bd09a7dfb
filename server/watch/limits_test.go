package watch_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/memlimit"
	pb "github.com/muster/muster/proto/muster/v1"
)

// putMany writes keys below "p" in one revision.
func (b bench) putMany(count int) {
	var puts []*pb.Op
	for i := range count {
		puts = append(puts, ops.Put(fmt.Appendf(nil, "p%05d", i), nil, 0))
	}
	b.log.Must(ops.Batch(puts...))
}

func prefixWatch() *pb.WatchRequest { return &pb.WatchRequest{Key: []byte("p"), End: []byte("q")} }

func TestWatchersShareALargeRevisionWhereverTheyStand(t *testing.T) {
	run(t, func(b bench) {
		const count = 2000
		early, whole := b.watch(prefixWatch()), b.watch(prefixWatch())
		half := b.watch(&pb.WatchRequest{Key: []byte("p01"), End: []byte("q")})
		b.log.Must(put("p", "before"))
		late := b.watch(prefixWatch())
		b.putMany(count)
		shared, _ := late.Next(b.Context())
		require.Len(b, shared.GetEvents(), count)
		b.log.Must(put("p", "after"))

		first, _ := early.Next(b.Context())
		require.Len(b, first.GetEvents(), 1)
		second, _ := early.Next(b.Context())
		require.Same(b, shared, second)
		require.Equal(b, []string{"p@4"}, b.drain(early))
		require.Equal(b, []string{"p@4"}, b.drain(late))
		require.Len(b, b.drain(whole), count+2)
		require.Len(b, b.drain(half), count/2)
	})
}

func TestARevisionThatDoesNotFitInMemoryIsReportedAsCompacted(t *testing.T) {
	run(t, func(b bench) {
		b.hub.Limits.Memory = memlimit.New(1 << 20)
		all, one := b.watch(prefixWatch()), b.watch(&pb.WatchRequest{Key: []byte("p00007")})
		b.putMany(2000)
		_, err := all.Next(b.Context())
		require.Equal(b, pb.Code_CODE_COMPACTED, err.GetCode())
		require.EqualValues(b, 3, err.GetOldestRevision())
		require.Equal(b, []string{"p00007@2"}, b.drain(one))
	})
}

func TestNoWaitParksWhileMemoryIsShort(t *testing.T) {
	run(t, func(b bench) {
		b.hub.Limits.Memory = memlimit.New(1 << 30)
		parked := b.wait(&pb.Wait{Keys: keys("k")})
		b.hub.Limits.Memory.Observe(600<<20, 0)
		_, err := b.hub.Wait(b.Context(), ops.Wait(&pb.Wait{Keys: keys("k")}), b.machine.Guard(nil, nil), func(int64) {})
		require.Equal(b, pb.Code_CODE_BUSY, err.GetCode())
		b.log.Must(put("k", "v"))
		require.NotNil(b, parked())
		require.NotNil(b, b.wait(&pb.Wait{Keys: keys("k")})())
	})
}

func TestNothingIsMissedBetweenAnEntryAndItsWakeUps(t *testing.T) {
	run(t, func(b bench) {
		ahead := newBench(b.T)
		ahead.log.Must(put("p", "v"))
		entry := ahead.log.Entries[len(ahead.log.Entries)-1]
		watcher := b.watch(prefixWatch())
		applied, err := b.machine.Apply(entry.Index, entry.Term, entry.Data)
		require.NoError(b, err)

		watcher.RequestProgress()
		progress, _ := watcher.Next(b.Context())
		require.EqualValues(b, 1, progress.GetRevision(), "progress passed an event that was not sent")
		b.hub.Applied(applied)
		require.Equal(b, []string{"p@2"}, b.drain(watcher))
	})
}
