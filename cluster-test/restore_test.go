package clustertest

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
	pb "github.com/muster/muster/proto/muster/v1"
)

// restoreFrom gives a stopped member a new directory, with the flags that it is started with.
func restoreFrom(t *testing.T, file string, m *testbed.Member) {
	t.Helper()
	require.NoError(t, os.RemoveAll(m.DataDir))
	args, serve := []string{"snapshot", "restore", file}, m.Command().Args
	for i, arg := range serve {
		name, _, joined := strings.Cut(arg, "=")
		if slices.Contains([]string{"--name", "--data-dir", "--initial-cluster", "--initial-cluster-token"}, name) {
			if args = append(args, arg); !joined {
				args = append(args, serve[i+1])
			}
		}
	}
	start(t, muster(t, args...)).succeed()
}

// listeners are a watch and a wait of the Go client's, and a watch of etcd's.
type listeners struct {
	native, wait chan error
	etcd         clientv3.WatchChan
}

func listen(t *testing.T, c *cluster, native *client.Client) listeners {
	t.Helper()
	ctx := testContext(t)
	l := listeners{native: make(chan error, 1), wait: make(chan error, 1)}
	watcher, err := native.Watch(ctx, "quiet", client.WatchOptions{})
	require.NoError(t, err)
	go func() { _, err := watcher.Next(); l.native <- err }()
	go func() { l.wait <- native.Wait(ctx, "quiet") }()
	l.etcd = clientv3To(t, c.Endpoints()...).Watch(ctx, "quiet", clientv3.WithCreatedNotify())
	require.True(t, (<-l.etcd).Created)
	eventually(t, "the wait is parked", func() bool {
		waits, err := native.Do(ctx, &pb.Request{Body: &pb.Request_ListWaits{ListWaits: &pb.ListWaits{}}})
		return err == nil && waits.GetWaits().GetTotal() > 0
	})
	// By its answer, the client has also heard at which revision the wait parked.
	_, err = native.NumKeys(ctx)
	require.NoError(t, err)
	return l
}

func (l listeners) requireToldToResync(t *testing.T) {
	t.Helper()
	for _, err := range []error{<-l.native, <-l.wait} {
		require.ErrorIs(t, err, client.ErrCompacted)
		require.ErrorContains(t, err, "the cluster was restored")
	}
	told := <-l.etcd
	require.ErrorIs(t, told.Err(), rpctypes.ErrCompacted)
}

func TestClientsFromBeforeARestoreOrRecoveryAreToldToResync(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	native, file := c.client(), filepath.Join(t.TempDir(), "backup")
	count := func() int64 {
		for {
			// A write under the old cluster's session may be reported as in doubt.
			sum, err := native.Add(testContext(t), "counter", 1)
			if !errors.Is(err, client.ErrOutcomeUnknown) {
				require.NoError(t, err)
				return sum
			}
		}
	}
	killAll := func() {
		for _, m := range c.Members {
			m.Kill()
		}
	}
	count()
	start(t, c.muster("snapshot", "save", file)).succeed()

	// The second time, the clients are ahead of the first restore.
	for range 2 {
		for range 5 {
			count()
		}
		before := listen(t, c, native)
		killAll()
		for _, m := range c.Members {
			restoreFrom(t, file, m)
		}
		c.restart()
		before.requireToldToResync(t)
		require.EqualValues(t, 2, count())
		c.waitConverged()
	}

	before := listen(t, c, native)
	killAll()
	survivor, old := c.Members[0], c.Members[1]
	start(t, muster(t, "recover", "--data-dir", survivor.DataDir)).succeed()
	start(t, survivor.Command())
	before.requireToldToResync(t)
	require.EqualValues(t, 3, count())
	start(t, old.Command()).waitLine("belongs to cluster")
	require.EqualValues(t, 4, count())
}

func TestAFlippedByteIsReportedAndNeverServed(t *testing.T) {
	t.Parallel()
	const inSnapshot, inLog = "kept in a snapshot", "kept in the log"
	c := startCluster(t, 1, "--snapshot-count", "20")
	member, native := c.Members[0], c.client()
	set := func(value string) {
		err := native.Set(testContext(t), "k/"+value[len(value)-1:], []byte(value))
		require.NoError(t, err)
	}
	set(inSnapshot)
	snapshots := func() []string {
		found, _ := filepath.Glob(filepath.Join(member.DataDir, "snapshots", "*[0-9]", "state.bin"))
		return found
	}
	for len(snapshots()) == 0 {
		set("filler")
	}
	set(inLog)
	file := filepath.Join(t.TempDir(), "backup")
	start(t, c.muster("snapshot", "save", file)).succeed()
	require.NoError(t, member.Terminate(testContext(t)))

	refused := func(cmd *exec.Cmd, why string) {
		ended := run(t, cmd)
		require.Equal(t, 2, ended.status, ended.stderr)
		require.Contains(t, ended.stderr, why)
	}
	for dir, value := range map[string]string{"snapshots": inSnapshot, "wal": inLog} {
		flipBit(t, filepath.Join(member.DataDir, dir), value, func() {
			refused(member.Command(), "damaged")
			refused(muster(t, "recover", "--data-dir", member.DataDir), "damaged")
		})
	}
	target := filepath.Join(t.TempDir(), "restored")
	flipBit(t, file, inLog, func() {
		refused(muster(t, "snapshot", "status", file), "damaged: its SHA-256 does not match")
		refused(muster(t, "snapshot", "restore", file, "--data-dir", target), "damaged: its SHA-256 does not match")
		refused(muster(t, "snapshot", "restore", file, "--data-dir", target, "--skip-hash-check"), "damaged at record")
		require.NoDirExists(t, target)
	})
	c.restart()
	require.Equal(t, inLog+"\n", start(t, c.muster("get", "k/g")).succeed(), "the refusals changed nothing")
}

// flipBit corrupts text in each file at or below root that contains it, while meanwhile runs.
func flipBit(t *testing.T, root, text string, meanwhile func()) {
	t.Helper()
	originals := map[string][]byte{}
	require.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(path)
		at := bytes.Index(content, []byte(text))
		if at < 0 {
			return err
		}
		originals[path] = bytes.Clone(content)
		content[at] ^= 1
		return os.WriteFile(path, content, 0o600)
	}))
	require.NotEmpty(t, originals)
	meanwhile()
	for path, content := range originals {
		require.NoError(t, os.WriteFile(path, content, 0o600))
	}
}

func TestEtcdctlSavesThroughAProxyAndEtcdsOwnFileIsRefused(t *testing.T) {
	t.Parallel()
	save := func(addr string) string {
		file := filepath.Join(t.TempDir(), "backup.db")
		start(t, exec.Command(needs.Program(t, "etcdctl"), "--endpoints", addr, "--dial-timeout", testTimeout.String(), "snapshot", "save", file)).succeed()
		return file
	}
	c := startCluster(t, 1)
	start(t, c.muster("set", "k", "v")).succeed()
	proxy, _ := c.startProxy("--listen")
	require.Contains(t, start(t, muster(t, "snapshot", "status", "--json", save(proxy))).succeed(), `"keys":1`)

	ended := run(t, muster(t, "snapshot", "restore", save(startReferenceEtcd(t)), "--data-dir", t.TempDir()))
	require.Equal(t, 2, ended.status)
	require.Contains(t, ended.stderr, "a database of etcd's")
	require.Contains(t, ended.stderr, "muster import")
}
