package clustertest

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/tools/testbed"
)

// muster returns a muster command that knows of no cluster.
func muster(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	return withEnv(exec.Command(binary(t), args...))
}

// withEnv adds NAME=value settings to cmd's environment.
func withEnv(cmd *exec.Cmd, settings ...string) *exec.Cmd {
	if cmd.Env == nil {
		cmd.Env = testbed.Environ()
	}
	cmd.Env = append(cmd.Env, settings...)
	return cmd
}

// process is a background command whose waits fail the test.
type process struct {
	*testbed.Process
	t *testing.T
}

// start runs cmd in the background until the test ends, and shows its output if
// the test fails.
func start(t *testing.T, cmd *exec.Cmd) *process {
	t.Helper()
	dir := t.TempDir()
	started, err := testbed.StartProcess(withEnv(cmd), filepath.Join(dir, "stdout"), filepath.Join(dir, "stderr"))
	require.NoError(t, err)
	t.Cleanup(func() {
		started.Kill()
		if t.Failed() {
			t.Logf("%s\nstdout:\n%sstderr:\n%s", started, testbed.Tail(started.Stdout()), testbed.Tail(started.Stderr()))
		}
	})
	return &process{started, t}
}

// waitLine waits for a line, on either stream, that matches the regular
// expression, and returns the match and its groups.
func (p *process) waitLine(pattern string) []string {
	p.t.Helper()
	match, err := p.WaitLine(testContext(p.t), regexp.MustCompile(pattern))
	require.NoError(p.t, err)
	return match
}

// outcome is how a command ended. After signal n, status is 128+n.
type outcome struct {
	status         int
	stdout, stderr string
}

// wait waits for the command to end.
func (p *process) wait() outcome {
	p.t.Helper()
	status, err := p.Wait(testContext(p.t))
	require.NoError(p.t, err)
	return outcome{status, p.Stdout(), p.Stderr()}
}

// succeed waits for exit status 0, and returns the standard output.
func (p *process) succeed() string {
	p.t.Helper()
	ended := p.wait()
	require.Zero(p.t, ended.status, "exit status of %s", p)
	return ended.stdout
}

// run runs cmd to its end.
func run(t *testing.T, cmd *exec.Cmd) outcome {
	t.Helper()
	return start(t, cmd).wait()
}
