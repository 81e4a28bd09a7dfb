package clustertest

import (
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/muster/muster/internal/testkit/needs"
)

// musterAsEtcd returns the path of a link to muster that is named etcd.
func musterAsEtcd(t *testing.T) string {
	t.Helper()
	link := filepath.Join(t.TempDir(), "etcd")
	require.NoError(t, os.Symlink(binary(t), link))
	return link
}

// loneEtcdFlags are as a script written for etcd has them.
func loneEtcdFlags(dir, clientURL, peerAddr string) []string {
	peer := "http://" + peerAddr
	return []string{
		"-data-dir", dir, "-listen-client-urls", clientURL, "--advertise-client-urls=" + clientURL,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default=" + peer,
		"--quota-backend-bytes=8589934592", "--heartbeat-interval=100", "-pre-vote",
	}
}

func TestServeKnowsEveryFlagThatEtcdLists(t *testing.T) {
	t.Parallel()
	help := run(t, exec.Command(needs.Program(t, "etcd"), "--help"))
	args := []string{}
	for _, match := range regexp.MustCompile(`(?m)^  (--[a-z0-9-]+)`).FindAllStringSubmatch(help.stdout+help.stderr, -1) {
		args = append(args, match[1])
	}
	require.Greater(t, len(args), 100)
	link := musterAsEtcd(t)
	for _, flag := range args {
		// The value may be refused, but --version keeps it from starting anything.
		require.NotContains(t, run(t, exec.Command(link, flag+"=1", "--version")).stderr, "unknown flag")
	}
	require.Regexp(t, `^etcd Version: 3\.7\.\d+\nmuster Version: `, start(t, exec.Command(link, "-version")).succeed())
}

func modificationTimes(t *testing.T, dir string) map[string]time.Time {
	t.Helper()
	times := map[string]time.Time{}
	require.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			times[path] = info.ModTime()
		}
		return err
	}))
	return times
}

// It follows docs/migrating.md, under a client that is never told.
func TestALeaseHolderAndAWatcherCarryOnAcrossTheSwap(t *testing.T) {
	t.Parallel()
	realEtcd, link := needs.Program(t, "etcd"), musterAsEtcd(t)
	addr, oldDir, oldPeer := freeAddr(t), t.TempDir(), freeAddr(t)
	etcd := start(t, exec.Command(realEtcd, loneEtcdFlags(oldDir, "http://"+addr, oldPeer)...))
	interimAddr, newDir, newPeer := freeAddr(t), t.TempDir(), freeAddr(t)
	interim := start(t, exec.Command(link, loneEtcdFlags(newDir, "http://"+interimAddr, newPeer)...))
	interim.waitLine("ignoring --pre-vote: muster has its own rules")
	interim.waitLine("listening for clients")

	holder, ctx := clientv3To(t, addr), testContext(t)
	lease, err := holder.Grant(ctx, 40)
	require.NoError(t, err)
	put, err := holder.Put(ctx, "worker", "up", clientv3.WithLease(lease.ID))
	require.NoError(t, err)
	events := holder.Watch(ctx, "worker", clientv3.WithRev(put.Header.GetRevision()))
	require.Len(t, (<-events).Events, 1)
	renewals, err := holder.KeepAlive(ctx, lease.ID)
	require.NoError(t, err)

	start(t, muster(t, "import", "--from", addr, "--endpoints", interimAddr)).succeed()
	etcd.Kill()
	interim.Signal(syscall.SIGTERM)
	interim.succeed()
	start(t, exec.Command(link, loneEtcdFlags(newDir, "http://"+addr, newPeer)...))

	for byMuster := false; !byMuster; {
		renewal := <-renewals
		require.NotNil(t, renewal, "the holder lost its lease")
		require.EqualValues(t, 40, renewal.TTL)
		byMuster = renewal.GetClusterId() != put.Header.GetClusterId()
	}
	swapped, err := holder.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision("worker"), "=", put.Header.GetRevision())).
		Then(clientv3.OpPut("worker", "still up", clientv3.WithLease(lease.ID))).Commit()
	require.NoError(t, err)
	require.True(t, swapped.Succeeded)
	next := <-events
	require.NoError(t, next.Err())
	require.Len(t, next.Events, 1)
	require.Equal(t, put.Header.GetRevision()+1, next.Events[0].Kv.GetModRevision())
	require.EqualValues(t, 2, next.Events[0].Kv.GetVersion())

	before := modificationTimes(t, oldDir)
	refused := run(t, exec.Command(link, loneEtcdFlags(oldDir, "http://"+freeAddr(t), freeAddr(t))...))
	require.Equal(t, 2, refused.status)
	require.Contains(t, refused.stderr, "muster import --from")
	require.Equal(t, before, modificationTimes(t, oldDir))
}

func TestServeTellsSystemdThatItHasStarted(t *testing.T) {
	t.Parallel()
	// A socket's path must be shorter than that of a test's own directory may be.
	dir, err := os.MkdirTemp("", "notify")
	require.NoError(t, err)
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "socket")
	systemd, err := net.ListenPacket("unixgram", socket)
	require.NoError(t, err)
	defer systemd.Close()
	start(t, withEnv(exec.Command(musterAsEtcd(t), loneEtcdFlags(t.TempDir(), "http://"+freeAddr(t), freeAddr(t))...), "NOTIFY_SOCKET="+socket))

	notifySocket{systemd, t}.awaitReady()
}
