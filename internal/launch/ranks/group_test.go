package ranks

import (
	"bytes"
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const testTimeout, poll = 30 * time.Second, 5 * time.Millisecond

// screen records each write.
type screen struct {
	mu     sync.Mutex
	writes []string
}

func (s *screen) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.writes = append(s.writes, string(p))
	return len(p), nil
}

func (s *screen) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Join(s.writes, "")
}

func (s *screen) await(t *testing.T, text string) {
	t.Helper()
	require.Eventually(t, func() bool { return strings.Contains(s.String(), text) }, testTimeout, poll,
		"%q never appeared", text)
}

func shell(script string, out io.Writer) Spec {
	return Spec{Command: []string{"sh", "-c", script}, Env: os.Environ(), Stdout: out, Stderr: out}
}

// start kills the group when the test ends.
func start(t *testing.T, specs ...Spec) *Group {
	g := Start(specs...)
	t.Cleanup(func() { assert.NoError(t, g.Stop(t.Context())) })
	return g
}

// finish lets the group end by itself.
func finish(t *testing.T, g *Group) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	defer cancel()
	require.NoError(t, g.Stop(ctx))
	g.Flush(ctx)
	require.NoError(t, ctx.Err())
	<-g.Done()
}

func kill(t *testing.T, g *Group) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.NoError(t, g.Stop(ctx))
}

func TestOutputIsPrefixedByWholeLines(t *testing.T) {
	var out, errs screen
	var log bytes.Buffer
	spec := shell(`printf a; printf 'b\n\ncrlf\r\n10%%\r20%%\rend'`, &out)
	spec.Prefix, spec.Log = "[0] ", &log
	other := shell(`echo oops >&2`, &out)
	other.Stderr = &errs
	g := start(t, spec, other)
	finish(t, g)

	assert.True(t, g.Succeeded())
	assert.Equal(t, []string{"[0] ab\n", "[0] \n", "[0] crlf\r\n", "[0] 10%\r", "[0] 20%\r", "[0] end\n"}, out.writes)
	assert.Equal(t, "ab\n\ncrlf\r\n10%\r20%\rend", log.String())
	assert.Equal(t, "oops\n", errs.String())
}

func TestEndlessLineIsBrokenBetweenCharacters(t *testing.T) {
	text := strings.Repeat("語", 200_000)
	file := filepath.Join(t.TempDir(), "line")
	require.NoError(t, os.WriteFile(file, []byte(text), 0o600))
	var out screen
	finish(t, start(t, Spec{Command: []string{"cat", file}, Env: os.Environ(), Stdout: &out, Stderr: &out}))
	for _, line := range out.writes {
		assert.True(t, len(line) <= maxLineBytes+1 && utf8.ValidString(line))
	}
	assert.True(t, strings.ReplaceAll(out.String(), "\n", "") == text)
}

type stuckTerminal struct {
	reached, resume chan struct{}
	written         atomic.Int64
}

func (s *stuckTerminal) Write(p []byte) (int, error) {
	if s.written.Add(int64(len(p))) == int64(len(p)) {
		close(s.reached)
	}
	<-s.resume
	return len(p), nil
}

func TestStuckTerminalHoldsUpTheRankButNotItsEnd(t *testing.T) {
	terminal := &stuckTerminal{reached: make(chan struct{}), resume: make(chan struct{})}
	g := start(t, shell("yes", terminal))
	<-terminal.reached
	kill(t, g)
	close(terminal.resume)
	finish(t, g)
	assert.Less(t, terminal.written.Load(), int64(2<<20), "no more than a pipe holds")
}

func TestFailures(t *testing.T) {
	for want, spec := range map[string]Spec{
		"exited with status 3":  shell("exit 3", io.Discard),
		"was killed by SIGKILL": shell("kill -9 $$", io.Discard),
		"could not be started":  {Command: []string{filepath.Join(t.TempDir(), "missing")}},
		"could not be started:": {Command: []string{"true"}, Dir: filepath.Join(t.TempDir(), "missing")},
		"along with its guard":  shell("kill -9 $PPID; sleep 600", io.Discard),
	} {
		g := start(t, shell("sleep 600", io.Discard), spec)
		<-g.Done()
		failures := g.Failures()
		require.Len(t, failures, 1)
		assert.Equal(t, 1, failures[0].Index)
		assert.Contains(t, failures[0].What, want)
		assert.False(t, g.Succeeded())
	}
}

func TestFailureKeepsTheLastLines(t *testing.T) {
	g := start(t, shell("seq 100000; exit 1", io.Discard))
	finish(t, g)
	_, _, lastLines := g.Inspect(0)
	assert.Len(t, strings.Split(lastLines, "\n"), tailLines)
	assert.True(t, strings.HasSuffix(lastLines, "99999\n100000"))
}

func TestRankThatIsSlowToExitStillFailedFirst(t *testing.T) {
	var out screen
	gate := filepath.Join(t.TempDir(), "gate")
	await := `until [ -e "$0" ]; do sleep 0.01; done; `
	slow, quick := shell("echo Traceback >&2; "+await+"exit 1", &out), shell(await+"exit 2", &out)
	slow.Command, quick.Command = append(slow.Command, gate+"2"), append(quick.Command, gate+"1")
	g := start(t, slow, quick)
	out.await(t, "Traceback")
	require.NoError(t, os.WriteFile(gate+"1", nil, 0o600))
	<-g.Done()
	require.NoError(t, os.WriteFile(gate+"2", nil, 0o600))

	failures := g.Failures()
	require.Len(t, failures, 2)
	assert.True(t, failures[0].At.Before(failures[1].At))
}

func TestKilledRankFailedBeforeThePeerThatNoticed(t *testing.T) {
	peer := shell("echo connection reset >&2; touch noticed; exit 1", io.Discard)
	killed := shell("until [ -e noticed ]; do sleep 0.01; done; kill -9 $$", io.Discard)
	peer.Dir = t.TempDir()
	killed.Dir = peer.Dir
	g := start(t, peer, killed)
	finish(t, g)
	failures := g.Failures()
	require.Len(t, failures, 2)
	assert.True(t, failures[1].At.Before(failures[0].At))
}

func TestInterruptReachesAFrozenGrandchild(t *testing.T) {
	var out screen
	g := start(t, shell(`sh -c 'trap "echo saved; exit" TERM; kill -STOP $$; while :; do sleep 0.01; done'; true`, &out))
	require.Eventually(t, func() bool { _, frozen, _ := g.Inspect(0); return frozen }, testTimeout, poll)
	g.Interrupt(syscall.SIGTERM)
	finish(t, g)
	assert.Contains(t, out.String(), "saved")
}

func TestSignalReachesOnlyTheRank(t *testing.T) {
	var out screen
	g := start(t,
		shell(`sleep 600 & trap 'kill -0 $! && echo alive' USR1; echo ready; while :; do sleep 0.01; done`, &out))
	out.await(t, "ready")
	g.Signal(syscall.SIGUSR1)
	out.await(t, "alive")
}

func TestNothingIsLeftBehind(t *testing.T) {
	spawn := "sleep 600"
	if _, err := exec.LookPath("setsid"); err == nil && adoptsOrphans {
		spawn = "setsid " + spawn
	}
	var out screen
	g := start(t, shell(`trap '' TERM; (`+spawn+` & echo $!)`, &out))
	<-g.Done()
	out.await(t, "\n")
	orphan, err := strconv.Atoi(strings.TrimSpace(out.String()))
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(orphan, 0))

	g.Interrupt(syscall.SIGTERM)
	kill(t, g)
	assert.ErrorIs(t, syscall.Kill(orphan, 0), syscall.ESRCH)
	assert.Equal(t, []int{0}, g.Killed())
	assert.True(t, g.Succeeded())
}

// copyShell installs the shell under a name by which it is not known for one.
func copyShell(t *testing.T, name string) (dir string) {
	dir = t.TempDir()
	sh, err := os.ReadFile("/bin/sh")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, name), sh, 0o700))
	return dir
}

func TestHelperIsInterruptedOnlyOnceItsParentHasExited(t *testing.T) {
	dir := copyShell(t, "trainer")
	const helper = `trap "echo helper stops; exit" TERM; echo ready; while :; do sleep 0.01; done`
	var out screen
	spec := shell(`trap : TERM
		./trainer -c 'trap "sleep 0.5; echo saved; exit" TERM; sh -c "$0" & wait' '`+helper+`'; true`, &out)
	spec.Dir, spec.Stderr = dir, io.Discard
	g := start(t, spec)
	out.await(t, "ready")
	g.Interrupt(syscall.SIGTERM)
	finish(t, g)
	assert.Equal(t, "ready\nsaved\nhelper stops\n", out.String())
	assert.Empty(t, g.Killed())
}
