package tcpstore

import (
	"bytes"
	"context"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/tools/testbed/torchclient"
	pb "github.com/muster/muster/proto/muster/v1"
)

// proxy is a Server under test.
type proxy struct {
	*Server
	t     *testing.T
	addr  string
	store *spy
	log   *logBuffer
}

// start serves one namespace of a new one-member cluster.
func start(t *testing.T) *proxy {
	t.Helper()
	return serve(t, membertest.Start(t, 1).Client().WithPrefix("job"))
}

func serve(t *testing.T, store backend.Backend) *proxy {
	t.Helper()
	return serveOn(t, listen(t), store)
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	return listener
}

func serveOn(t *testing.T, listener net.Listener, store backend.Backend) *proxy {
	t.Helper()
	p := &proxy{t: t, addr: listener.Addr().String(), store: &spy{Backend: store}, log: &logBuffer{}}
	p.Server = Serve(listener, Config{Store: p.store, Logger: hclog.New(&hclog.LoggerOptions{Output: p.log}), Waiter: "here"})
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), membertest.Timeout)
		defer cancel()
		assert.NoError(t, p.Shutdown(ctx))
		assert.Empty(t, p.barriers.watches)
		if t.Failed() {
			t.Log(p.log.String())
		}
	})
	return p
}

func (p *proxy) dial() *torchclient.Client {
	p.t.Helper()
	c, err := torchclient.Dial(p.t.Context(), p.addr)
	require.NoError(p.t, err)
	c.Timeout = membertest.Timeout
	p.t.Cleanup(func() { _ = c.Close() })
	return c
}

func (p *proxy) eventually(what string, condition func() bool) {
	p.t.Helper()
	require.Eventually(p.t, condition, membertest.Timeout, membertest.Poll, what)
}

func (p *proxy) waitLog(text string) {
	p.t.Helper()
	p.eventually("the log says "+text, func() bool { return strings.Contains(p.log.String(), text) })
}

// waitBlocked waits until the cluster has n blocked keys, and returns them.
func (p *proxy) waitBlocked(n int64) (blocked []*pb.WaitList_Blocked) {
	p.t.Helper()
	p.eventually("the waits are parked", func() bool {
		resp, err := p.store.Do(p.t.Context(), &pb.Request{Body: &pb.Request_ListWaits{ListWaits: &pb.ListWaits{}}})
		blocked = resp.GetWaits().GetBlocked()
		return err == nil && resp.GetWaits().GetTotal() == n
	})
	return blocked
}

// value reads a key, as it is on the wire, past the proxy.
func (p *proxy) value(key string) string {
	resp, err := p.store.Do(p.t.Context(), ops.Batch(ops.Get([]byte(key))))
	assert.NoError(p.t, err)
	return string(ops.Found(ops.First(resp)).GetValue())
}

func (p *proxy) waitValue(key, want string) {
	p.t.Helper()
	p.eventually(key+" is "+want, func() bool { return p.value(key) == want })
}

// raw is a bare connection, for exact bytes and for orders that no client makes.
type raw struct {
	net.Conn
	t *testing.T
}

func (p *proxy) connect() raw {
	p.t.Helper()
	socket, err := new(net.Dialer).DialContext(p.t.Context(), "tcp", p.addr)
	require.NoError(p.t, err)
	require.NoError(p.t, socket.SetDeadline(time.Now().Add(2*membertest.Timeout)))
	p.t.Cleanup(func() { _ = socket.Close() })
	return raw{socket, p.t}
}

// raw returns a connection that the server has accepted and validated.
func (p *proxy) raw() raw { return p.connect().send([]byte(greeting)).inStep() }

func (r raw) send(parts ...any) raw {
	r.t.Helper()
	_, err := r.Write(wire(parts...))
	require.NoError(r.t, err)
	return r
}

func (r raw) expect(parts ...any) raw {
	r.t.Helper()
	want := wire(parts...)
	got := make([]byte, len(want))
	_, err := io.ReadFull(r, got)
	require.NoError(r.t, err)
	require.Equal(r.t, want, got)
	return r
}

// inStep shows that no other reply is on its way.
func (r raw) inStep() raw {
	r.t.Helper()
	return r.send(opPing, []byte("ping")).expect([]byte("ping"))
}

// stillParked cancels a wait, and shows that it had not been answered.
func (r raw) stillParked() raw {
	r.t.Helper()
	return r.send(opCancelWait).expect(cancelled).inStep()
}

func (r raw) expectClosed() {
	r.t.Helper()
	rest, err := io.ReadAll(r)
	if err != nil {
		require.ErrorContains(r.t, err, "reset")
	}
	require.Empty(r.t, rest)
}

var ready, notReady, cancelled = []byte{0}, []byte{1}, []byte{1}

// spy records the writes that reach a backend, and can hold them back.
type spy struct {
	backend.Backend
	mu     sync.Mutex
	writes []*pb.Request
	gate   chan struct{}
}

func (s *spy) Start(ctx context.Context, req *pb.Request) func() (*pb.Response, error) {
	s.mu.Lock()
	s.writes = append(s.writes, req)
	gate := s.gate
	s.mu.Unlock()
	if gate != nil {
		select {
		case <-gate:
		case <-ctx.Done():
		}
	}
	return s.Backend.Start(ctx, req)
}

// hold makes Start block, as it does when too many writes are in flight.
func (s *spy) hold() (release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	gate := make(chan struct{})
	s.gate = gate
	return func() { close(gate) }
}

func (s *spy) seen() []*pb.Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.writes
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}
