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
)

func TestKillReachesAServerThatAScriptStarted(t *testing.T) {
	dir := t.TempDir()
	script, fifo := filepath.Join(dir, "server"), filepath.Join(dir, "alive")
	require.NoError(t, syscall.Mkfifo(fifo, 0o600))
	// A child that was forked while the script was open for writing would make it busy.
	syscall.ForkLock.RLock()
	err := os.WriteFile(script, []byte("#!/bin/sh\n"+`sleep 120 >"$ALIVE"; exit`), 0o700)
	syscall.ForkLock.RUnlock()
	require.NoError(t, err)

	ctx, giveUp := context.WithCancel(t.Context())
	opened := make(chan *os.File, 1)
	go func() {
		defer giveUp()
		alive, _ := os.Open(fifo) // It returns once the script's child has the other end.
		opened <- alive
	}()
	_, err = Start(ctx, Config{Binary: script, Etcd: true, Dir: dir, Size: 1, Env: []string{"ALIVE=" + fifo}})
	require.ErrorIs(t, err, context.Canceled)

	alive := <-opened
	defer alive.Close()
	require.NoError(t, alive.SetReadDeadline(time.Now().Add(time.Minute)))
	_, err = io.ReadAll(alive)
	require.NoError(t, err, "the child outlived its cluster")
}
