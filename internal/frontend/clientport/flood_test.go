package clientport

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/util/memlimit"
)

const (
	mib           = 1 << 20
	limitBytes    = 64 * mib
	maxFrameBytes = 16 << 10
	timeout       = 40 * time.Second // less than gRPC gives a silent client
	poll          = 5 * time.Millisecond

	answers = testpb.TestService_UnaryCall_FullMethodName
	echoes  = testpb.TestService_FullDuplexCall_FullMethodName
	ignores = testpb.TestService_StreamingInputCall_FullMethodName
)

// target is a Port with low limits, and the service on it.
type target struct {
	testpb.UnimplementedTestServiceServer
	t        *testing.T
	address  string
	metrics  *prometheus.Registry
	limit    *memlimit.Limit
	memory   *backpressure
	baseline int64

	mu  sync.Mutex
	log strings.Builder
}

func (*target) UnaryCall(_ context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	return &testpb.SimpleResponse{Payload: &testpb.Payload{Body: make([]byte, req.GetResponseSize())}}, nil
}

func (*target) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	for {
		req, err := stream.Recv()
		if err == nil {
			err = stream.Send(&testpb.StreamingOutputCallResponse{Payload: req.GetPayload()})
		}
		if err != nil {
			return err
		}
	}
}

func (*target) StreamingInputCall(stream testpb.TestService_StreamingInputCallServer) error {
	<-stream.Context().Done()
	return nil
}

// startTarget has no measurement of the heap, which is the test's too. The test says how full memory is.
func startTarget(t *testing.T) *target {
	s := &target{t: t, metrics: prometheus.NewRegistry(), limit: memlimit.New(limitBytes)}
	port := New(Config{
		Trouble: func() string { return "" }, Metrics: s.metrics, Limits: Limits{Memory: s.limit},
		Logger: hclog.New(&hclog.LoggerOptions{Output: &s.log, Mutex: &s.mu}),
	})
	testpb.RegisterTestServiceServer(port.GRPC, s)
	listeners, err := Listen(t.Context(), "the test", "127.0.0.1:0")
	require.NoError(t, err)
	port.Serve(listeners...)
	t.Cleanup(port.Close)
	s.address = listeners[0].Addr().String()
	s.memory = port.memory
	s.baseline = liveBytes()
	return s
}

func (s *target) fill(percent int64) { s.limit.Observe(limitBytes/100*percent, 0) }

// held is the port's estimate for all connections.
func (s *target) held() (bytes int64) {
	for _, c := range s.memory.conns.Range {
		bytes += c.(*conn).held()
	}
	return bytes
}

func liveBytes() int64 {
	runtime.GC()
	runtime.GC() // the first only ages what sync.Pool keeps
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc + stats.StackInuse)
}

func (s *target) metric(name string) float64 {
	families, _ := s.metrics.Gather()
	for _, family := range families {
		if family.GetName() == "muster_"+name {
			return family.GetMetric()[0].GetGauge().GetValue() + family.GetMetric()[0].GetCounter().GetValue()
		}
	}
	return -1
}

func (s *target) awaitAtLeast(name string, least float64) {
	s.t.Helper()
	require.Eventually(s.t, func() bool { return s.metric(name) >= least }, timeout, poll, name)
}

func (s *target) awaitHeld(least, most int64) {
	s.t.Helper()
	require.EventuallyWithT(s.t, func(t *assert.CollectT) {
		held := s.held()
		assert.True(t, least <= held && held <= most, "%d bytes are held", held)
	}, timeout, poll)
}

func (s *target) logged(text string) {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	assert.Contains(s.t, s.log.String(), text)
}

func (s *target) dial() *grpc.ClientConn {
	conn, err := grpc.NewClient(s.address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (s *target) context() context.Context {
	ctx, cancel := context.WithTimeout(s.t.Context(), timeout)
	s.t.Cleanup(cancel)
	return ctx
}

func (s *target) servesSmallCalls() {
	s.t.Helper()
	conn := s.dial()
	_, err := healthpb.NewHealthClient(conn).Check(s.context(), &healthpb.HealthCheckRequest{})
	require.NoError(s.t, err)
	require.NoError(s.t, conn.Invoke(s.context(), answers, sized(1000), new(testpb.SimpleResponse)))
}

func sized(bytes int) *testpb.SimpleRequest {
	return &testpb.SimpleRequest{Payload: &testpb.Payload{Body: make([]byte, bytes)}}
}

func framed(message proto.Message) []byte {
	data, _ := proto.Marshal(message)
	return append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(data))), data...)
}

// rawClient is a client that gives no window for replies. Its writes fail once it has been dropped, which is no error.
type rawClient struct {
	net.Conn
	*http2.Framer
	next  uint32
	acked chan struct{}
}

func (s *target) dialRaw() *rawClient {
	conn, err := new(net.Dialer).DialContext(s.t.Context(), "tcp", s.address)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	require.NoError(s.t, conn.SetDeadline(time.Now().Add(timeout)))
	r := &rawClient{conn, http2.NewFramer(conn, conn), 1, make(chan struct{}, 1)}
	_, _ = io.WriteString(conn, http2.ClientPreface)
	_ = r.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize})
	go func() {
		defer close(r.acked)
		for frame, err := r.ReadFrame(); err == nil; frame, err = r.ReadFrame() {
			if ping, ok := frame.(*http2.PingFrame); ok && ping.IsAck() {
				r.acked <- struct{}{}
			}
		}
	}()
	return r
}

// flush returns once the server has read all that was sent, or has hung up.
func (r *rawClient) flush() {
	_ = r.WritePing(false, [8]byte{})
	<-r.acked
}

func (r *rawClient) open(method string, headers ...string) (stream uint32) {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	headers = append([]string{":method", "POST", ":scheme", "http", ":path", method, ":authority", "muster", "content-type", "application/grpc"}, headers...)
	for i := 0; i < len(headers); i += 2 {
		_ = encoder.WriteField(hpack.HeaderField{Name: headers[i], Value: headers[i+1], Sensitive: true})
	}
	stream, r.next = r.next, r.next+2
	_ = r.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: block.Bytes(), EndHeaders: true})
	return stream
}

func (r *rawClient) send(stream uint32, data []byte, end bool) {
	for len(data) > 0 {
		n := min(len(data), maxFrameBytes)
		if r.WriteData(stream, end && n == len(data), data[:n]) != nil {
			return
		}
		data = data[n:]
	}
}

func TestAFloodLosesItsConnectionOnceMemoryIsExhausted(t *testing.T) {
	unfinished := framed(sized(2 * mib))[:2*mib]
	for name, flood := range map[string]struct {
		calls int
		call  func(*rawClient)
	}{
		"unfinished requests": {16, func(r *rawClient) { r.send(r.open(answers), unfinished, false) }},
		"unread requests":     {64, func(r *rawClient) { r.send(r.open(ignores), unfinished[:mib/2], false) }},
		"headers":             {2000, func(r *rawClient) { r.open(ignores, "padding", strings.Repeat("~", 15<<10)) }},
		"open calls":          {2000, func(r *rawClient) { r.open(ignores) }},
		"small replies": {500, func(r *rawClient) {
			r.send(r.open(answers), framed(&testpb.SimpleRequest{ResponseSize: 60 << 10}), true)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := startTarget(t)
			bystander, err := testpb.NewTestServiceClient(s.dial()).FullDuplexCall(s.context())
			require.NoError(t, err)
			s.fill(60)
			r := s.dialRaw()
			for range flood.calls {
				flood.call(r)
			}
			s.awaitHeld(24*mib, 128*mib)
			s.servesSmallCalls()
			assert.Zero(t, s.metric("connections_dropped_total"))

			s.fill(80)
			s.awaitAtLeast("connections_dropped_total", 1)
			s.logged("--memory-limit of 64 MiB")
			require.EventuallyWithT(t, func(t *assert.CollectT) {
				assert.Less(t, liveBytes()-s.baseline, int64(8*mib), "live memory")
			}, timeout, 20*poll)
			s.servesSmallCalls()
			require.NoError(t, bystander.Send(&testpb.StreamingOutputCallRequest{}))
			_, err = bystander.Recv()
			require.NoError(t, err)
			assert.EqualValues(t, 1, s.metric("connections_dropped_total"))
		})
	}
}

func TestLargeRequestsWaitForATurnWhileMemoryIsShortAndSmallOnesDoNot(t *testing.T) {
	s := startTarget(t)
	s.fill(60)
	require.NoError(t, s.memory.senders.Acquire(s.context(), maxSenders))
	var senders sync.WaitGroup
	const conns = 16
	for range conns {
		conn, ctx := s.dial(), s.context()
		senders.Go(func() { assert.NoError(t, conn.Invoke(ctx, answers, sized(mib), new(testpb.SimpleResponse))) })
	}
	s.awaitHeld(conns*largeBytes, conns*2*largeBytes)
	s.servesSmallCalls()
	s.awaitHeld(conns*largeBytes, conns*2*largeBytes)
	s.memory.senders.Release(maxSenders)
	senders.Wait()
	assert.Zero(t, s.metric("connections_dropped_total"))
}

func TestALargeReplyGivesItsRoomBackWhenItsCallIsReset(t *testing.T) {
	s := startTarget(t)
	r := s.dialRaw()
	stream := r.open(answers)
	r.send(stream, framed(&testpb.SimpleRequest{ResponseSize: mib}), true)
	s.awaitHeld(mib, 2*mib)
	require.NoError(t, r.WriteRSTStream(stream, http2.ErrCodeCancel))
	r.flush()
	s.awaitHeld(0, 1<<10)
	assert.EqualValues(t, 1, s.metric("connections"))
}

func TestALongLivedStreamKeepsNothingOfItsPast(t *testing.T) {
	s := startTarget(t)
	stream, err := testpb.NewTestServiceClient(s.dial()).FullDuplexCall(s.context())
	require.NoError(t, err)
	for size := 1; size < 2*mib; size += size/2 + 1 {
		for range 3 {
			require.NoError(t, stream.Send(&testpb.StreamingOutputCallRequest{Payload: sized(size).GetPayload()}))
		}
		for range 3 {
			_, err := stream.Recv()
			require.NoError(t, err)
		}
	}
	s.awaitHeld(0, 2*largeBytes)
}

func TestABurstOfLargeRequestsIsHeldBackBeforeMemoryIsShort(t *testing.T) {
	s, unfinished := startTarget(t), framed(sized(2 * mib))[:2*mib]
	greedy := s.dialRaw()
	for range 30 {
		greedy.send(greedy.open(answers), unfinished, false)
	}
	s.awaitAtLeast("connections_dropped_total", 1)
	s.awaitHeld(0, 0)

	require.NoError(t, s.memory.senders.Acquire(s.context(), maxSenders))
	for range 16 {
		r := s.dialRaw()
		go r.send(r.open(answers), unfinished, false)
	}
	s.awaitHeld(limitBytes/16, limitBytes/8)
	s.servesSmallCalls()
	s.awaitHeld(limitBytes/16, limitBytes/8)
}

func TestConnectionsThatHoldLittleAreNeverClosedForMemory(t *testing.T) {
	s := startTarget(t)
	s.fill(80)
	const calls = 3
	const conns = limitBytes/16/(calls*callBytes) + 8
	for range conns {
		r := s.dialRaw()
		for range calls {
			r.open(ignores)
		}
	}
	s.awaitHeld(conns*calls*callBytes, conns*largeBytes)
	s.memory.evict()
	assert.Zero(t, s.metric("connections_dropped_total"))
}

func TestAClientThatReadsNothingCannotKeepMemoryShort(t *testing.T) {
	t.Parallel()
	s := startTarget(t)
	bystander, err := testpb.NewTestServiceClient(s.dial()).FullDuplexCall(s.context())
	require.NoError(t, err)
	r := s.dialRaw()
	for range 20 {
		r.send(r.open(answers), framed(&testpb.SimpleRequest{ResponseSize: 60 << 10}), true)
	}
	s.fill(60)
	s.awaitAtLeast("connections_dropped_total", 1)
	s.awaitHeld(0, largeBytes)
	require.NoError(t, bystander.Send(&testpb.StreamingOutputCallRequest{}))
	_, err = bystander.Recv()
	require.NoError(t, err)
}

func TestASlowReaderIsNotTakenForAStalledOne(t *testing.T) {
	s := startTarget(t)
	r := s.dialRaw()
	stream := r.open(answers)
	r.send(stream, framed(&testpb.SimpleRequest{ResponseSize: mib}), true)
	var c *conn
	require.Eventually(t, func() bool {
		value, ok := s.memory.conns.Load("1")
		if !ok {
			return false
		}
		c = value.(*conn)
		c.mu.Lock()
		defer c.mu.Unlock()
		return len(c.reserved) > 0
	}, timeout, poll)
	for range 3 {
		for range stallChecks - 1 {
			require.False(t, c.hasStalled(true))
		}
		goal := c.written.Load() + progressBytes
		require.NoError(t, r.WriteWindowUpdate(stream, progressBytes))
		require.Eventually(t, func() bool { return c.written.Load() >= goal }, timeout, poll)
		require.False(t, c.hasStalled(true))
	}
	for range stallChecks - 1 {
		c.hasStalled(true)
	}
	assert.True(t, c.hasStalled(true))
}
