package testbed

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func writeServer(t *testing.T, commands string) string {
	t.Helper()
	script := filepath.Join(t.TempDir(), "server")
	// A child that was forked while the script was open for writing would make it busy.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	require.NoError(t, os.WriteFile(script, []byte("#!/bin/sh\n"+commands), 0o700))
	return script
}

func TestKillReachesAServerThatAScriptStarted(t *testing.T) {
	dir := t.TempDir()
	script, fifo := writeServer(t, `sleep 120 >"$ALIVE"; exit`), filepath.Join(dir, "alive")
	require.NoError(t, syscall.Mkfifo(fifo, 0o600))

	ctx, giveUp := context.WithCancel(t.Context())
	opened := make(chan *os.File, 1)
	go func() {
		defer giveUp()
		alive, _ := os.Open(fifo) // It returns once the script's child has the other end.
		opened <- alive
	}()
	_, err := Start(ctx, Config{Binary: script, Etcd: true, Dir: dir, Size: 1, Env: []string{"ALIVE=" + fifo}})
	require.ErrorIs(t, err, context.Canceled)

	alive := <-opened
	defer alive.Close()
	require.NoError(t, alive.SetReadDeadline(time.Now().Add(time.Minute)))
	_, err = io.ReadAll(alive)
	require.NoError(t, err, "the child outlived its cluster")
}

func TestAMemberHasItsOwnSessionExceptInABenchmark(t *testing.T) {
	for _, direct := range []bool{false, true} {
		c := &Cluster{
			config: Config{Binary: writeServer(t, "exec sleep 120"), Etcd: true, Dir: t.TempDir(), Direct: direct},
		}
		t.Cleanup(c.Close)
		m, err := c.newMember(nil)
		require.NoError(t, err)
		require.NoError(t, m.Restart())
		session, err := unix.Getsid(m.Process().PID())
		require.NoError(t, err)
		require.Equal(t, !direct, session == m.Process().PID())
	}
}
