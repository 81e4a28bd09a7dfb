package register

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestExpandIPBracketsIPv6WhereItIsAHost(t *testing.T) {
	const value = `{ip}:80 http://{ip}/ http://{ip}:80 [{ip}]:80 {ip} {port}`
	assert.Equal(t, `10.0.0.7:80 http://10.0.0.7/ http://10.0.0.7:80 [10.0.0.7]:80 10.0.0.7 {port}`,
		ExpandIP(value, netip.MustParseAddr("::ffff:10.0.0.7")))
	assert.Equal(t, `[fd00::7]:80 http://[fd00::7]/ http://[fd00::7]:80 [fd00::7]:80 fd00::7 {port}`,
		ExpandIP(value, netip.MustParseAddr("fd00::7")))
}

func TestOnlyFailuresInARowBeyondThoseToleratedCount(t *testing.T) {
	script := []int{500, 500, 204, 500, 500, 200, 500, 302, 503}
	var asked atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "/health", r.URL.Path, "a redirect is not followed")
		w.Header().Set("Location", "/elsewhere")
		w.WriteHeader(script[asked.Add(1)-1])
	}))
	defer server.Close()
	health := Health{URL: server.URL + "/health", Interval: time.Millisecond, Timeout: time.Minute, Tolerated: 2}
	require.ErrorContains(t, health.awaitFailure(t.Context()), "503")
	assert.EqualValues(t, len(script), asked.Load())
}

func TestAHungServerFailsItsCheck(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	defer server.Close()
	health := Health{URL: server.URL, Timeout: 20 * time.Millisecond}
	require.ErrorContains(t, health.check(t.Context()), "no answer within 20ms")
}

func TestTheKeyFollowsTheCommandsHealthAndExit(t *testing.T) {
	var sick atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if sick.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer server.Close()
	store := membertest.Start(t, 1).Client()
	ctx := membertest.Context(t)
	watcher, err := store.Watch(ctx, "key", client.WatchOptions{})
	require.NoError(t, err)
	requireNext := func(deleted bool) {
		t.Helper()
		events, err := watcher.Next()
		require.NoError(t, err)
		require.Equal(t, deleted, events[0].Deleted)
	}

	signals, status := make(chan os.Signal, 1), make(chan int, 1)
	go func() {
		status <- Run(t.Context(), Config{
			Client: store, Key: "key", TTL: time.Hour, Signals: signals,
			Health:  &Health{URL: server.URL, Interval: 10 * time.Millisecond, Timeout: time.Minute},
			Process: ranks.Spec{Command: []string{"sleep", "600"}, Env: os.Environ(), Stdout: io.Discard, Stderr: io.Discard},
			Notify:  func(string, ...any) {},
		})
	}()
	requireNext(false)
	sick.Store(true)
	requireNext(true)
	sick.Store(false)
	requireNext(false)
	signals <- syscall.SIGUSR1 // it dies of that
	requireNext(true)
	assert.Equal(t, 128+int(syscall.SIGUSR1), <-status)
}
