package clustertest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

const (
	memoryLimitBytes = 1 << 30
	watchedKeys      = 20_000
)

var (
	nativePrefixWatch = &pb.WatchRequest{Key: []byte("watched/"), End: []byte("watched0")}
	etcdPrefixWatch   = &etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_CreateRequest{
		CreateRequest: &etcdserverpb.WatchCreateRequest{Key: []byte("watched/"), RangeEnd: []byte("watched0")},
	}}
)

// newMemoryCgroup makes a cgroup below the test's own, and returns the file through which a process joins it.
func newMemoryCgroup(t *testing.T, name string) (procs string, err error) {
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return "", err
	}
	mount, limitFile, line := "/sys/fs/cgroup/memory", "memory.limit_in_bytes", `(?m)^\d+:memory:(.*)$`
	if !regexp.MustCompile(line).Match(own) {
		mount, limitFile, line = "/sys/fs/cgroup", "memory.max", `(?m)^0::(.*)$`
	}
	group := regexp.MustCompile(line).FindSubmatch(own)
	if group == nil {
		return "", os.ErrNotExist
	}
	dir, err := os.MkdirTemp(filepath.Join(mount, string(group[1])), "muster-test-"+name)
	if err != nil {
		return "", err
	}
	t.Cleanup(func() { assert.NoError(t, os.Remove(dir)) })
	limit := []byte(strconv.Itoa(memoryLimitBytes))
	return filepath.Join(dir, "cgroup.procs"), os.WriteFile(filepath.Join(dir, limitFile), limit, 0)
}

// limitMemory has each member find its limit in a cgroup, or gives it the flag where the test can make none.
func limitMemory(t *testing.T) func(*testbed.Member, *exec.Cmd) error {
	cgroups := map[string]string{}
	for _, name := range []string{"m1", "m2", "m3"} {
		if procs, err := newMemoryCgroup(t, name); err == nil {
			cgroups[name] = procs
		} else {
			t.Logf("%s gets --memory-limit and no cgroup: %v", name, err)
		}
	}
	return func(m *testbed.Member, cmd *exec.Cmd) error {
		if procs, ok := cgroups[m.Name]; ok {
			cmd.Path = "/bin/sh"
			cmd.Args = append([]string{"sh", "-c", `echo $$ > "$0" && exec "$@"`, procs}, cmd.Args...)
		} else {
			cmd.Args = append(cmd.Args, "--memory-limit="+strconv.Itoa(memoryLimitBytes))
		}
		return nil
	}
}

// checkPeak requires that a process is alive, and that its resident memory has never passed the limit.
func checkPeak(t *testing.T, when, name string, process *testbed.Process, limitBytes int) {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", process.PID()))
	require.NoError(t, err, "%s: %s has died", when, name)
	peak := regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)
	require.NotNil(t, peak, "%s: %s has died", when, name)
	kibibytes, _ := strconv.Atoi(string(peak[1]))
	t.Logf("%s: %s has a peak RSS of %d MiB", when, name, kibibytes>>10)
	require.Less(t, kibibytes<<10, limitBytes)
}

// putKeys writes tiny keys under a lease, which take the most memory for what the quota counts.
func putKeys(ctx context.Context, store *client.Client, prefix string, count int, lease client.LeaseID) error {
	puts := make([]*pb.Op, count)
	for i := range puts {
		puts[i] = ops.Put(fmt.Append(nil, prefix, i), []byte("v"), int64(lease))
	}
	_, err := store.Do(ctx, ops.Batch(puts...))
	return err
}

// floodPort overwrites large values, scans, and asks for large replies that it never reads, all at once.
// Any call may be refused as busy, but writes must get through, and none may fail as if the store were full.
func floodPort(ctx context.Context, t *testing.T, process *testbed.Process, endpoint string) {
	const writers, scanners, slowReaders, wantedWrites = 600, 40, 40, 200
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		_, _ = process.Wait(ctx)
		stop()
	}()
	var flood sync.WaitGroup
	var written, full atomic.Int64
	put := &etcdserverpb.PutRequest{Key: []byte("large"), Value: make([]byte, 1<<20)}
	var kv etcdserverpb.KVClient
	for i := range writers {
		if i%6 == 0 {
			kv = etcdserverpb.NewKVClient(membertest.Dial(t, endpoint))
		}
		kv := kv
		flood.Go(func() {
			for ctx.Err() == nil {
				if _, err := kv.Put(ctx, put); err != nil {
					if errors.Is(rpctypes.Error(err), rpctypes.ErrNoSpace) {
						full.Add(1)
					}
					wake.After(ctx, time.Second)
				} else if written.Add(1) == wantedWrites {
					stop()
				}
			}
		})
	}
	scan := &etcdserverpb.RangeRequest{Key: []byte("fill/"), RangeEnd: []byte("fill0"), Limit: 100_000}
	for range scanners {
		conn := membertest.Dial(t, endpoint)
		flood.Go(func() {
			for again := true; again; again = wake.After(ctx, 100*time.Millisecond) {
				_ = conn.Invoke(ctx, etcdserverpb.KV_Range_FullMethodName, scan, &emptypb.Empty{})
			}
		})
	}
	for range slowReaders {
		conn := membertest.Dial(t, endpoint, grpc.WithStaticStreamWindowSize(64<<10))
		flood.Go(func() {
			for range 100 {
				stream, err := conn.NewStream(ctx, &grpc.StreamDesc{}, etcdserverpb.KV_Range_FullMethodName)
				if err == nil {
					_ = stream.SendMsg(&etcdserverpb.RangeRequest{Key: put.GetKey()})
				}
			}
		})
	}
	flood.Wait()
	require.GreaterOrEqual(t, written.Load(), int64(wantedWrites), "the server has died, or takes no writes")
	assert.Zero(t, full.Load(), "writes that failed for lack of space")
}

// watchByThousands opens watches of "watched/". The function that it returns waits until each has had a response with
// all the keys. The responses are not decoded, which would take longer than all the rest.
func watchByThousands(ctx context.Context, t *testing.T, endpoint, method string, req proto.Message) (await func()) {
	const conns, watchesPerConn = 50, 20
	var watchers sync.WaitGroup
	for range conns {
		conn := membertest.Dial(t, endpoint)
		for range watchesPerConn {
			stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true, ClientStreams: true}, method)
			require.NoError(t, err)
			require.NoError(t, stream.SendMsg(req))
			require.NoError(t, stream.RecvMsg(&emptypb.Empty{}))
			watchers.Go(func() {
				var response emptypb.Empty
				for proto.Size(&response) < watchedKeys*len("watched/") {
					if !assert.NoError(t, stream.RecvMsg(&response)) {
						return
					}
				}
			})
		}
	}
	return watchers.Wait
}

func TestAMemberInOneGiBIsFilledFloodedWatchedAndRestarted(t *testing.T) {
	needs.Integration(t)
	c := startConfigured(t, testbed.Config{Size: 3, Direct: true, Prepare: limitMemory(t)})
	ctx, cancel := context.WithTimeout(t.Context(), 7*time.Minute)
	defer cancel()
	checkPeaks := func(when string, members ...*testbed.Member) {
		for _, m := range members {
			checkPeak(t, when, m.Name, m.Process(), memoryLimitBytes)
		}
	}
	target := c.leader()
	lagging := c.Others(target)[0]
	store := c.client(target)
	// Comparing hashes, as waitConverged does, takes too long for so many keys.
	awaitCaughtUp := func() {
		for _, m := range c.Members {
			_, err := c.client(m).Do(ctx, ops.Batch())
			require.NoError(t, err)
		}
	}
	keyLease, err := store.Grant(ctx, time.Hour)
	require.NoError(t, err)
	holder := c.client(target) // it has no other member to renew at
	lease, err := holder.Grant(ctx, 10*time.Second)
	require.NoError(t, err)
	defer holder.KeepAlive(ctx, lease).Stop()

	require.NoError(t, store.Set(ctx, "large", make([]byte, 1<<20)))
	require.NoError(t, putKeys(ctx, store, "watched/", watchedKeys, 0))
	for i := 0; err == nil; i++ {
		err = putKeys(ctx, store, fmt.Sprintf("fill/%d/", i), 10_000, keyLease)
	}
	require.ErrorIs(t, err, client.ErrNoSpace)
	require.ErrorContains(t, err, "256 MiB")
	checkPeaks("filled", c.Members...)

	// It will have to load the leader's snapshot beside a full store of its own.
	awaitCaughtUp()
	lagging.Pause()
	floodPort(ctx, t, target.Process(), target.Endpoint)
	checkPeaks("flooded", c.Others(lagging)...)

	awaitNative := watchByThousands(ctx, t, target.Endpoint, musterrpc.StreamService_Watch_FullMethodName,
		nativePrefixWatch)
	awaitEtcd := watchByThousands(ctx, t, target.Endpoint, etcdserverpb.Watch_Watch_FullMethodName, etcdPrefixWatch)
	deleted, err := store.DeletePrefix(ctx, "watched")
	require.NoError(t, err)
	require.EqualValues(t, watchedKeys, deleted)
	awaitNative()
	awaitEtcd()
	checkPeaks("watched", target)

	lagging.Resume()
	awaitCaughtUp()
	require.Regexp(t, `(?m)^muster_snapshots_loaded_total [1-9]`, scrape(t, lagging.Endpoint))
	checkPeaks("caught up", c.Members...)
	_, err = holder.Renew(ctx, lease)
	require.NoError(t, err, "the lease was lost")

	defer c.client().KeepAlive(ctx, lease).Stop()
	require.NoError(t, target.Restart())
	awaitCaughtUp()
	checkPeaks("restarted", c.Members...)
	_, err = holder.Renew(ctx, lease)
	require.NoError(t, err, "the lease was lost")
	require.NoError(t, store.Set(ctx, "after", nil))
}

func TestAProxyInOneGiBIsWatchedAndFlooded(t *testing.T) {
	needs.Integration(t)
	c := startConfigured(t, testbed.Config{Size: 1, Direct: true})
	address, proxy := c.startProxy("--memory-limit=1GiB", "--listen")
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	store := c.client()
	require.NoError(t, store.Set(ctx, "large", make([]byte, 1<<20)))
	require.NoError(t, putKeys(ctx, store, "watched/", watchedKeys, 0))

	await := watchByThousands(ctx, t, address, etcdserverpb.Watch_Watch_FullMethodName, etcdPrefixWatch)
	_, err := store.DeletePrefix(ctx, "watched")
	require.NoError(t, err)
	await()
	checkPeak(t, "watched", "the proxy", proxy.Process, memoryLimitBytes)
	floodPort(ctx, t, proxy.Process, address)
	checkPeak(t, "flooded", "the proxy", proxy.Process, memoryLimitBytes)
}
