package clustertest

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/chaos"
	"github.com/muster/muster/internal/tools/chaos/workload"
)

// chaosRun is "muster chaos" in a directory of its own, which is its TMPDIR too.
type chaosRun struct {
	t   *testing.T
	dir string
}

func newChaosRun(t *testing.T) chaosRun { return chaosRun{t, t.TempDir()} }

// file writes an executable file, and returns its path.
func (c chaosRun) file(name, text string) string {
	path := filepath.Join(c.dir, name)
	// A child that another test forked meanwhile would hold the file open, and it could not be run.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	require.NoError(c.t, os.WriteFile(path, []byte(text), 0o700))
	return path
}

func (c chaosRun) command(steps string, args ...string) *exec.Cmd {
	cmd := muster(c.t, append([]string{"chaos", "--schedule", c.file("faults.yaml", steps)}, args...)...)
	cmd.Dir = c.dir
	return withEnv(cmd, "TMPDIR="+c.dir)
}

func (c chaosRun) report() string {
	page, err := os.ReadFile(filepath.Join(c.dir, "muster-chaos.html"))
	require.NoError(c.t, err)
	return string(page)
}

func (c chaosRun) leftovers() []string {
	dirs, err := filepath.Glob(filepath.Join(c.dir, "muster-chaos-*"))
	require.NoError(c.t, err)
	return dirs
}

// verdicts reads the output of --json, by promise.
func verdicts(t *testing.T, stdout string) map[string]string {
	t.Helper()
	var printed struct {
		Findings []struct{ Promise, Verdict string }
	}
	require.NoError(t, json.Unmarshal([]byte(stdout), &printed))
	byPromise := map[string]string{}
	for _, finding := range printed.Findings {
		byPromise[finding.Promise] = finding.Verdict
	}
	return byPromise
}

func TestChaosPasses(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	c := newChaosRun(t)
	ended := run(t, c.command("[{fault: kill-leader, after: 3s}, {fault: drop-client-replies, after: 2s}]"))
	require.Zero(t, ended.status)
	assert.Regexp(t, `(?s)kill-leader: kill the leader \(m\d\).*leads in term.*drop-client-replies.*mended`, ended.stderr)
	assert.Regexp(t, `(?m)^PASS: 3 members of muster, seed \d+: .* 2 faults`, ended.stdout)
	assert.Contains(t, c.report(), "<title>muster chaos: pass</title>")
	assert.Empty(t, c.leftovers())
}

func TestChaosJudgesACommand(t *testing.T) {
	t.Parallel()
	const twoFaults = "[{fault: kill-leader, after: 200ms, for: 200ms}, {fault: delay, after: 1s, for: 200ms}]"
	for name, tc := range map[string]struct {
		flags  []string
		script string
		status int
		says   string
	}{
		"survives": {
			script: `for n in $(seq 100000); do [ "$("$0" add n 1 --timeout 1m)" = $n ] || exit 9; [ -e stop ] && exit; done`,
			says:   `pass +the command survives +it exited with status 0 after 2 faults`,
		},
		"fails":       {script: `printf 'oh \033[2Jno\n' >&2; exit 3`, status: 1, says: `fail +the command survives +it exited with status 3 .*\n +oh .*no`},
		"hangs":       {flags: []string{"--timeout=100ms"}, script: "sleep 600", status: 1, says: `fail +the command survives +it had not ended`},
		"is a server": {flags: []string{"--service"}, script: "sleep 600", says: `pass +the command survives +it was still running after 2 faults`},
	} {
		t.Run(name, func(t *testing.T) {
			if len(tc.flags) > 0 {
				needs.Integration(t)
			}
			t.Parallel()
			c := newChaosRun(t)
			p := start(t, c.command(twoFaults, append(tc.flags, "--", "sh", "-c", tc.script, binary(t))...))
			if tc.status == 0 {
				p.waitLine("delay: ")
				c.file("stop", "")
			}
			ended := p.wait()
			assert.Equal(t, tc.status, ended.status)
			assert.Regexp(t, tc.says, ended.stdout)
			assert.NotContains(t, ended.stdout, "\033")
		})
	}
}

func TestChaosDoesNotPassACommandThatMetNoFault(t *testing.T) {
	t.Parallel()
	ended := run(t, newChaosRun(t).command("[{fault: kill-all, after: 5m}]", "--json", "--", "echo", "hello"))
	assert.Equal(t, 1, ended.status)
	assert.Equal(t, "inconclusive", verdicts(t, ended.stdout)[chaos.Survives])
	assert.Contains(t, ended.stderr, "hello\n")
}

func TestInterruptedChaosLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	c := newChaosRun(t)
	p := start(t, c.command("[{fault: pause-all, after: 0, for: 5m}]", "--", "sh", "-c", "echo pid $$; exec sleep 600"))
	pid, err := strconv.Atoi(p.waitLine(`^pid (\d+)`)[1])
	require.NoError(t, err)
	p.waitLine("pause-all")
	p.Signal(syscall.SIGINT)
	assert.Equal(t, 130, p.wait().status)
	assert.ErrorIs(t, syscall.Kill(pid, 0), syscall.ESRCH)
	assert.Empty(t, c.leftovers())
	assert.NoFileExists(t, filepath.Join(c.dir, "muster-chaos.html"))
}

func TestChaosFailsAServerThatNeverServes(t *testing.T) {
	t.Parallel()
	for name, script := range map[string]string{"exits": "exit 0", "hangs": "exec sleep 600"} {
		t.Run(name, func(t *testing.T) {
			c := newChaosRun(t)
			ended := run(t, c.command("[delay]", "--json", "--recovery-timeout=1s", "--server-binary", c.file("server", "#!/bin/sh\n"+script)))
			assert.Equal(t, 1, ended.status)
			assert.Equal(t, map[string]string{chaos.Starts: "fail"}, verdicts(t, ended.stdout))
			assert.Contains(t, c.report(), "<title>muster chaos: fail</title>")
		})
	}
}

// The planted bug is below a real server: each start wipes its data directory.
func TestChaosCatchesAServerThatForgets(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	c := newChaosRun(t)
	server := c.file("server", "#!/bin/sh\n"+`rm -rf "${2#--data-dir=}"; exec "$SERVER" serve "$@"`)
	cmd := c.command("[{fault: kill-all, after: 3s, for: 0}]", "--json", "--recovery-timeout=20s", "--server-binary", server)
	ended := run(t, withEnv(cmd, "SERVER="+binary(t)))
	assert.Equal(t, 1, ended.status)
	for _, promise := range []string{workload.Linearizable, workload.AddsCount, workload.LeasesLast} {
		assert.Equal(t, "fail", verdicts(t, ended.stdout)[promise], promise)
	}
	assert.Contains(t, c.report(), "Offending history: "+workload.Linearizable)
	assert.Len(t, c.leftovers(), 1)
}

func TestChaosCatchesAMemberThatCannotRestart(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	c := newChaosRun(t)
	server := c.file("server", "#!/bin/sh\n"+`[ -e "${2#--data-dir=}" ] && exit 1; exec "$SERVER" serve "$@"`)
	cmd := c.command("[{fault: kill-follower, after: 0, for: 0}]", "--json", "--server-binary", server, "--service", "--", "sleep", "600")
	ended := run(t, withEnv(cmd, "SERVER="+binary(t)))
	assert.Equal(t, 1, ended.status)
	for _, promise := range []string{chaos.Recovers, chaos.NoCrash} {
		assert.Equal(t, "fail", verdicts(t, ended.stdout)[promise], promise)
	}
}

// A real etcd checks the checkers. Its leases are left out: it does not promise
// muster's bounds, and does lose leases when it is frozen.
func TestChaosAcceptsARealEtcd(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	const steps = `
- {fault: isolate-leader-silently, for: 5s}
- {fault: cut-to-leader, for: 4s}
- stop-leader
- drop-client-replies
- kill-all`
	ended := run(t, newChaosRun(t).command(steps, "--json", "--server-binary", needs.Program(t, "etcd")))
	for _, promise := range []string{workload.Linearizable, workload.AddsCount, workload.WatchesWhole, chaos.Recovers, chaos.StatesAgree, chaos.NoCrash} {
		assert.Equal(t, "pass", verdicts(t, ended.stdout)[promise], promise)
	}
}
