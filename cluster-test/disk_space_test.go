package clustertest

import (
	"io/fs"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

const mebibyte = 1 << 20

// Nothing is injected here: the kernel runs out, on a tmpfs that only the test's own host sees.
func TestMemberOnARealFullDiskStopsAndComesBack(t *testing.T) {
	t.Parallel()
	for _, logStore := range logStores {
		t.Run(logStore, func(t *testing.T) {
			t.Parallel()
			if logStore != defaultLogStore {
				needs.Integration(t)
			}
			flag := "--log-store=" + logStore
			host := startHosts(t, "small")
			c := startClusterOn(t, host, flag)
			m := c.Members[0]
			m.Kill()
			mount := func(options string) {
				start(t, host[0].Command("mount", "--no-mtab", "-t", "tmpfs", "-o", options, "tmpfs", m.DataDir)).succeed()
			}
			mount("size=40m")
			member := start(t, m.Command())

			const values = 48
			store, ctx := c.client(), testContext(t)
			var acknowledged atomic.Int64
			written := make(chan error, 1)
			go func() {
				var err error
				for i := 0; i < values && err == nil; i++ {
					if _, err = store.Do(ctx, ops.Batch(
						ops.Put([]byte(strconv.Itoa(i)), make([]byte, mebibyte), 0), ops.Add([]byte("count"), 1, pb.AddOp_ENCODING_DECIMAL),
					)); err == nil {
						acknowledged.Add(1)
					}
				}
				written <- err
			}()
			requireStopsForRoom := func(member *process) {
				ended := member.wait()
				require.Contains(t, []int{1, 2}, ended.status)
				require.Contains(t, ended.stderr, "no space left on device; make room")
				require.NotContains(t, ended.stderr, "damaged")
				require.NotContains(t, ended.stderr, "goroutine ")
			}
			requireStopsForRoom(member)
			require.Positive(t, acknowledged.Load())
			requireStopsForRoom(start(t, m.Command())) // as a supervisor would try

			mount("remount,size=200m")
			start(t, m.Command())
			require.NoError(t, <-written)
			count, err := store.Get(ctx, "count")
			require.NoError(t, err)
			require.Equal(t, strconv.Itoa(values), string(count.Value))
		})
	}
}

func TestDiskUseFallsBackAfterABurst(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	// At rest there is the segment being written, and perhaps the one before it.
	const burst, atRest = 500 * mebibyte, 66 * mebibyte
	c := startCluster(t, 1, "--snapshot-count=300")
	store, ctx, dir := c.client(), testContext(t), c.Members[0].DataDir
	var peak int64
	for range burst / mebibyte {
		require.NoError(t, store.Set(ctx, "key", make([]byte, mebibyte)))
		peak = max(peak, diskUse(dir))
	}
	require.Greater(t, peak, int64(2*atRest))

	deleted, err := store.Do(ctx, ops.Batch(ops.Delete([]byte("key"))))
	require.NoError(t, err)
	_, err = store.Do(ctx, &pb.Request{Body: &pb.Request_Compact{Compact: &pb.Compact{Revision: deleted.GetRevision() - 1}}})
	require.NoError(t, err)
	eventually(t, "disk use falls back", func() bool {
		for range 100 {
			require.NoError(t, store.Set(ctx, "key", nil))
		}
		return diskUse(dir) < atRest
	})
	t.Logf("disk use peaked at %d MiB and fell to %d MiB", peak/mebibyte, diskUse(dir)/mebibyte)
}

// diskUse counts allocated blocks. Files may vanish meanwhile.
func diskUse(dir string) (bytes int64) {
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
		return nil
	})
	return bytes
}
