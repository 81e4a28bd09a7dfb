package ranks

import (
	"io"
	"os/exec"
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
