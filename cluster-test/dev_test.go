package clustertest

import (
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startDev runs "muster dev" with all its files in dir, and returns the setting that names its members.
func startDev(t *testing.T, dir string) (dev *process, endpoints string) {
	t.Helper()
	cmd := withEnv(muster(t, "dev", "--port=0"), "TMPDIR="+dir, "ETCD_NAME=not-for-dev", "ETCD_FORCE_NEW_CLUSTER=true")
	cmd.Dir = dir
	dev = start(t, cmd)
	return dev, dev.waitLine(`MUSTER_ENDPOINTS=\S+`)[0]
}

// leaderOfDev returns the latest leader that "muster dev" has announced.
func leaderOfDev(dev *process) (name string, pid int) {
	dev.waitLine(` leads, as process`)
	announced := allMatches(`(m\d leads, .*)\n`, dev.Stderr())
	_, err := fmt.Sscanf(announced[len(announced)-1], "%s leads, as process %d", &name, &pid)
	require.NoError(dev.t, err)
	return name, pid
}

func TestDevRestartsAKilledLeaderAndCleansUp(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	dev, endpoints := startDev(t, dir)
	require.Len(t, strings.Split(endpoints, ","), 3)
	typed := func(args ...string) string { return start(t, withEnv(muster(t, args...), endpoints)).succeed() }
	onFile := func() int {
		text, _ := os.ReadFile(filepath.Join(dir, "muster-leader.pid"))
		pid, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		return pid
	}
	typed("set", "greeting", "hello")

	name, pid := leaderOfDev(dev)
	require.Equal(t, pid, onFile())
	require.Regexp(t, `Leader: +`+name, typed("status"))
	require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	dev.waitLine(name + " is down")
	assert.Equal(t, "hello\n", typed("get", "greeting", "--timeout=0"))
	eventually(t, "the file names the next leader", func() bool { return onFile() != 0 && onFile() != pid })
	eventually(t, name+" is back", func() bool { return strings.Contains(typed("status", "--timeout=0"), "3 of 3") })

	dev.Signal(syscall.SIGINT)
	dev.succeed()
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestDevCleansUpWhenItsTerminalCloses(t *testing.T) {
	t.Parallel()
	if signal.Ignored(syscall.SIGHUP) {
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP) // or the child would inherit nohup's wish
	}
	dir := t.TempDir()
	dev, _ := startDev(t, dir)
	_, leader := leaderOfDev(dev)
	dev.Signal(syscall.SIGHUP)
	dev.succeed()
	assert.False(t, running(leader))
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestDevsMembersEndWhenItIsKilled(t *testing.T) {
	t.Parallel()
	dev, _ := startDev(t, t.TempDir())
	children, err := filepath.Glob("/proc/" + strconv.Itoa(dev.PID()) + "/task/*/children")
	require.NoError(t, err)
	_, leader := leaderOfDev(dev)
	members := []int{leader}
	for _, list := range children { // Linux also tells of the followers
		text, _ := os.ReadFile(list)
		for field := range strings.FieldsSeq(string(text)) {
			pid, err := strconv.Atoi(field)
			require.NoError(t, err)
			members = append(members, pid)
		}
	}
	dev.Signal(syscall.SIGKILL)
	eventually(t, "the members are gone", func() bool { return !slices.ContainsFunc(members, running) })
}

func TestDevWithoutAnAgentHasNoNodeAndNoUser(t *testing.T) {
	t.Parallel()
	dev := start(t, withEnv(muster(t, "dev", "--port=0", "--no-agent", "--leader-pid-file="), "TMPDIR="+t.TempDir()))
	endpoints := dev.waitLine(`MUSTER_ENDPOINTS=\S+`)[0]
	for _, group := range []string{"node", "user"} {
		assert.Empty(t, start(t, withEnv(muster(t, group, "list", "--json", "--timeout=0"), endpoints)).succeed())
	}
	dev.Signal(syscall.SIGINT)
	dev.succeed()
}
