package ranks

import (
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCommandOfAWrapperIsSignalledOnce(t *testing.T) {
	// After the first signal it runs long enough to notice another.
	const command = `trap 'echo asked; left=${left:-100}' TERM; echo ready
		until [ "$left" = 0 ]; do sleep 0.01; left=${left:+$((left - 1))}; done`
	for name, script := range map[string]string{
		"a program that only waits": `exec ./wrapper -c 'trap : TERM; sh -c "$COMMAND"; true'`,
		"a shell that passes it on": `trap 'kill $!' TERM; sh -c "$COMMAND" & wait; wait`,
		"two shells that pass it on": `trap 'kill $!' TERM
			sh -c 'trap "kill \$!" TERM; sh -c "$COMMAND" & wait; wait' & wait; wait`,
	} {
		t.Run(name, func(t *testing.T) {
			var out screen
			spec := shell(script, &out)
			spec.Dir, spec.Stderr = copyShell(t, "wrapper"), io.Discard
			spec.Env = append(spec.Env, "COMMAND="+command)
			g := start(t, spec)
			out.await(t, "ready")
			g.InterruptNow(syscall.SIGTERM)
			finish(t, g)
			assert.Equal(t, "ready\nasked\n", out.String())
		})
	}
}

func TestBusyProgramThatWaitsForACommandIsNoWrapper(t *testing.T) {
	cmd := exec.Command("sh", "-c", "cat; true")
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	defer func() {
		_ = stdin.Close()
		_ = cmd.Wait()
	}()
	require.Eventually(t, func() bool { return onlyWaits(cmd.Process.Pid) }, testTimeout, poll)

	defer func(usual float64) { maxWrapperCPUSeconds = usual }(maxWrapperCPUSeconds)
	maxWrapperCPUSeconds = 0
	assert.False(t, onlyWaits(cmd.Process.Pid))
}

func TestSignalsToEveryProcessAreNotRepeatedAfterTheFirst(t *testing.T) {
	var out screen
	g := start(t, shell(`trap 'echo usr1' USR1; trap 'echo usr2' USR2; trap 'echo term' TERM
		echo ready; while :; do sleep 0.01; done`, &out))
	out.await(t, "ready")
	rank, _ := g.Process(0)
	broadcast := func(sig syscall.Signal, printed string) {
		require.Eventually(t, func() bool {
			return slices.ContainsFunc(processes(), func(p procInfo) bool {
				isDetector := p.parent == os.Getpid() && strings.HasPrefix(procText(p.pid, "cmdline"), "cat\x00")
				return isDetector && syscall.Kill(p.pid, sig) == nil
			})
		}, testTimeout, poll, "no detector is running")
		require.NoError(t, syscall.Kill(rank, sig))
		out.await(t, printed)
	}
	// A signal for the launcher alone shows that those before it have been dealt with.
	signalLauncher := func(times int) {
		g.Signal(syscall.SIGUSR2)
		require.Eventually(t, func() bool { return strings.Count(out.String(), "usr2") == times }, testTimeout, poll)
	}
	broadcast(syscall.SIGUSR1, "usr1")
	g.Signal(syscall.SIGUSR1)
	signalLauncher(1)
	broadcast(syscall.SIGTERM, "term")
	g.Interrupt(syscall.SIGTERM)
	signalLauncher(2)
	assert.Equal(t, 1, strings.Count(out.String(), "usr1"))
	assert.Equal(t, 1, strings.Count(out.String(), "term"))
}
