package clustertest

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

// notifySocket is systemd's end of Type=notify.
type notifySocket struct {
	net.PacketConn
	t *testing.T
}

func listenAsSystemd(t *testing.T) notifySocket {
	t.Helper()
	dir, err := os.MkdirTemp(binaryDir, "") // a socket's path must be short
	require.NoError(t, err)
	conn, err := net.ListenPacket("unixgram", filepath.Join(dir, "notify"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return notifySocket{conn, t}
}

func (s notifySocket) variable() string { return "NOTIFY_SOCKET=" + s.LocalAddr().String() }

// next returns the next notice, or "" if none comes in time.
func (s notifySocket) next(within time.Duration) string {
	s.t.Helper()
	require.NoError(s.t, s.SetDeadline(time.Now().Add(within)))
	notice := make([]byte, 256)
	n, _, err := s.ReadFrom(notice)
	if err != nil {
		require.ErrorIs(s.t, err, os.ErrDeadlineExceeded)
	}
	return string(notice[:max(n, 0)])
}

// awaitReady returns the notice that says so.
func (s notifySocket) awaitReady() string {
	s.t.Helper()
	for {
		if notice := s.next(testTimeout); !strings.HasPrefix(notice, "STATUS=") {
			require.Regexp(s.t, "^READY=1", notice)
			return notice
		}
	}
}

// unitRestarts reports whether the example unit would start a member again that ended with this status.
func unitRestarts(t *testing.T, status int) bool {
	unit := readRepoFile(t, "examples/systemd/muster.service")
	require.Contains(t, unit, "\nRestart=on-failure\n")
	final := strings.Fields(strings.Join(allMatches(`(?m)^(?:RestartPrevent|Success)ExitStatus=(.*)`, unit), " "))
	return status != 0 && !slices.Contains(final, strconv.Itoa(status))
}

func TestAMemberTellsSystemdThatItIsReadyOnlyOnceItServes(t *testing.T) {
	t.Parallel()
	c, systemd := startCluster(t, 3), listenAsSystemd(t)
	// Access control must not keep the member from its own read.
	admin, ctx := clientv3To(t, c.Endpoints()...), testContext(t)
	_, userErr := admin.UserAdd(ctx, "root", "secret")
	_, roleErr := admin.UserGrantRole(ctx, "root", "root")
	_, err := admin.AuthEnable(ctx)
	require.NoError(t, errors.Join(userErr, roleErr, err))
	c.KillAll()
	first := start(t, withEnv(c.Members[0].Command(), systemd.variable()))
	first.waitLine("listening for clients")
	require.Regexp(t, "^STATUS=waiting to join: .+$", systemd.next(testTimeout), "one member of three has no quorum")
	require.NoError(t, c.Members[1].Restart())
	assert.Equal(t, "READY=1\nSTATUS=", systemd.awaitReady())
}

func TestAMemberWithACorruptAlarmTellsSystemdThatItHasJoined(t *testing.T) {
	t.Parallel()
	c, systemd, ctx := startCluster(t, 3), listenAsSystemd(t), testContext(t)
	admin := clientv3To(t, c.Endpoints()[0])
	status, err := admin.Status(ctx, c.Endpoints()[0])
	require.NoError(t, err)
	_, err = etcdserverpb.NewMaintenanceClient(admin.ActiveConnection()).Alarm(ctx, &etcdserverpb.AlarmRequest{
		Action: etcdserverpb.AlarmRequest_ACTIVATE, Alarm: etcdserverpb.AlarmType_CORRUPT, MemberID: status.Header.GetMemberId(),
	})
	require.NoError(t, err)
	c.Members[0].Kill()
	start(t, withEnv(c.Members[0].Command(), systemd.variable()))
	assert.Regexp(t, "\nSTATUS=.*CORRUPT alarm", systemd.awaitReady())
}

func TestTheUnitDoesNotRestartARemovedMember(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	removed := c.Others(c.leader())[0]
	removed.Kill()
	start(t, c.muster("member", "remove", removed.Name, "--timeout=2m")).succeed()

	ended := run(t, withEnv(removed.Command(), listenAsSystemd(t).variable()))
	assert.Contains(t, ended.stderr, "was removed from the cluster")
	assert.False(t, unitRestarts(t, ended.status), "status %d", ended.status)
	assert.Equal(t, 1, run(t, removed.Command()).status, "without systemd")
}

func TestTheUnitRestartsAMemberOnlyIfThatCanHelp(t *testing.T) {
	t.Parallel()
	serve := func(dir string, flags ...string) *exec.Cmd {
		return muster(t, append([]string{
			"serve", "--data-dir", dir, "--listen-client-urls=http://127.0.0.1:0", "--listen-peer-urls=http://127.0.0.1:0",
		}, flags...)...)
	}
	used, damaged := t.TempDir(), t.TempDir()
	start(t, serve(used)).waitLine("listening for clients")
	require.NoError(t, os.WriteFile(filepath.Join(damaged, "identity"), []byte("garbage"), 0o600))
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	// A limit on the size of files stands in for a full disk.
	full := exec.Command("sh", append([]string{"-c", `ulimit -f 8 && exec "$@"`, "sh"}, serve(t.TempDir()).Args...)...)

	for says, tc := range map[string]struct {
		cmd      *exec.Cmd
		restarts bool
	}{
		"damaged":                   {serve(damaged), false},
		"unknown flag":              {serve(t.TempDir(), "--no-such-flag"), false},
		"--log-format":              {serve(t.TempDir(), "--log-format=verse"), false},
		"file too large":            {full, true},
		"in use by another process": {serve(used), true},
		"address already in use":    {serve(t.TempDir(), "--listen-pprof", taken.Addr().String()), true},
	} {
		ended := run(t, withEnv(tc.cmd, listenAsSystemd(t).variable()))
		assert.Contains(t, ended.stderr, says)
		assert.Equal(t, tc.restarts, unitRestarts(t, ended.status), "%s: status %d", says, ended.status)
	}
	assert.Equal(t, 2, run(t, serve(damaged)).status, "without systemd")
	assert.True(t, unitRestarts(t, 2), "Go exits with 2 after a panic")
}
