package launch_test

import (
	"context"
	"io"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/testkit/membertest"
)

// stuckTerminal takes no output until the test ends.
type stuckTerminal struct {
	t       *testing.T
	reached func()
}

func (s stuckTerminal) Write([]byte) (int, error) {
	s.reached()
	<-s.t.Context().Done()
	return 0, io.ErrClosedPipe
}

func TestStuckTerminalDoesNotKeepANodeFromStopping(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	terminal := stuckTerminal{t, sync.OnceFunc(cancel)}
	err := launch.Run(ctx, launch.Config{
		Node: membership.Config{
			Client: membertest.Start(t, 1).Client(), RunID: "job", MinNodes: 1, MaxNodes: 1, Host: "gpu1", Ranks: 2,
			TTL: time.Minute, JoinTimeout: time.Minute, ClusterTimeout: time.Minute, Notify: func(string) {},
			Proxy: tcpstore.RoundProxy{},
		},
		Command: []string{"yes"}, Env: os.Environ(), Stdout: terminal, Stderr: terminal,
	})
	assert.ErrorIs(t, err, context.Canceled)
}

func TestShellCheck(t *testing.T) {
	assert.NoError(t, launch.ShellCheck("sleep 600 & true", time.Minute)(t.Context()))
	assert.EqualError(t, launch.ShellCheck("echo one; echo two; exit 3", time.Minute)(t.Context()),
		"its health check exited with status 3: two")
	assert.EqualError(t, launch.ShellCheck("sleep 600", time.Millisecond)(t.Context()),
		"its health check did not finish within 1ms")
}
