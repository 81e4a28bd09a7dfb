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
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

const (
	mib      = 1 << 20
	patience = 40 * time.Second // less than gRPC gives a silent client
	poll     = 5 * time.Millisecond

	answers = testpb.TestService_UnaryCall_FullMethodName
	echoes  = testpb.TestService_FullDuplexCall_FullMethodName
	ignores = testpb.TestService_StreamingInputCall_FullMethodName
	lingers = testpb.TestService_CacheableUnaryCall_FullMethodName
)

// target is a Port with low limits, and the service on it.
type target struct {
	testpb.UnimplementedTestServiceServer
	t         *testing.T
	address   string
	metrics   *prometheus.Registry
	letGo     chan struct{}
	lingering atomic.Int64
	baseline  int64

	mu  sync.Mutex
	log strings.Builder
}

func (*target) UnaryCall(_ context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	return &testpb.SimpleResponse{Payload: &testpb.Payload{Body: make([]byte, req.GetResponseSize())}}, nil
}

// EmptyCall stands for a read that may be put off.
func (*target) EmptyCall(ctx context.Context, req *testpb.Empty) (*testpb.Empty, error) {
	if CallOf(ctx).PutOff() {
		return nil, status.Error(codes.ResourceExhausted, "put off")
	}
	return req, nil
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

// CacheableUnaryCall keeps its request even if the caller gives up.
func (s *target) CacheableUnaryCall(_ context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	s.lingering.Add(1)
	<-s.letGo
	return &testpb.SimpleResponse{Payload: req.GetPayload()}, nil
}

func startTarget(t *testing.T) *target {
	s := &target{t: t, metrics: prometheus.NewRegistry(), letGo: make(chan struct{})}
	port := New(Config{
		Trouble: func() string { return "" }, Metrics: s.metrics, Logger: hclog.New(&hclog.LoggerOptions{Output: &s.log, Mutex: &s.mu}),
		Limits: Limits{CallBytes: 16 * mib, ReplyBytes: 8 * mib},
	})
	testpb.RegisterTestServiceServer(port.GRPC, s)
	listeners, err := Listen(t.Context(), "the test", "127.0.0.1:0")
	require.NoError(t, err)
	port.Serve(listeners...)
	t.Cleanup(port.Close)
	s.address, s.baseline = listeners[0].Addr().String(), liveBytes()
	return s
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
	require.Eventually(s.t, func() bool { return s.metric(name) >= least }, patience, poll, name)
}

func (s *target) awaitNone(names ...string) {
	s.t.Helper()
	for _, name := range names {
		require.Eventually(s.t, func() bool { return s.metric(name) == 0 }, patience, poll, name)
	}
}

func (s *target) awaitNothingHeld() {
	s.t.Helper()
	s.awaitNone("call_bytes", "arriving_bytes", "queued_reply_bytes", "unsent_reply_bytes", "connections_paused")
}

// holdsAtMost checks the heap and the books. A closed connection's calls take a moment to end.
func (s *target) holdsAtMost(name string, most int64) {
	s.t.Helper()
	require.EventuallyWithT(s.t, func(t *assert.CollectT) {
		assert.Less(t, liveBytes()-s.baseline, most+8*mib, "live memory")
	}, patience, 20*poll)
	assert.LessOrEqual(s.t, s.metric(name), float64(most))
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

func (s *target) patient() context.Context {
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	s.t.Cleanup(cancel)
	return ctx
}

func (s *target) servesSmallCalls() {
	s.t.Helper()
	conn := s.dial()
	_, err := healthpb.NewHealthClient(conn).Check(s.patient(), &healthpb.HealthCheckRequest{})
	require.NoError(s.t, err)
	require.NoError(s.t, conn.Invoke(s.patient(), answers, sized(1000), new(testpb.SimpleResponse)))
}

func sized(bytes int) *testpb.SimpleRequest {
	return &testpb.SimpleRequest{Payload: &testpb.Payload{Body: make([]byte, bytes)}}
}

func framed(message proto.Message) []byte {
	data, _ := proto.Marshal(message)
	return append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(data))), data...)
}

// rude is a client that gives no window for replies. Its writes fail once it has been dropped, which is no error.
type rude struct {
	net.Conn
	*http2.Framer
	next  uint32
	acked chan struct{}
}

func (s *target) dialRudely() *rude {
	conn, err := new(net.Dialer).DialContext(s.t.Context(), "tcp", s.address)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	require.NoError(s.t, conn.SetDeadline(time.Now().Add(patience)))
	r := &rude{conn, http2.NewFramer(conn, conn), 1, make(chan struct{}, 1)}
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
func (r *rude) flush() {
	_ = r.WritePing(false, [8]byte{})
	<-r.acked
}

func (r *rude) open(method string, headers ...string) (stream uint32) {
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

func (r *rude) send(stream uint32, data []byte, end bool) {
	for len(data) > 0 {
		n := min(len(data), maxFrameBytes)
		if r.WriteData(stream, end && n == len(data), data[:n]) != nil {
			return
		}
		data = data[n:]
	}
}

func TestRequestsThatNobodyReadsAreBoundedInSum(t *testing.T) {
	request := framed(sized(4 * mib))
	for name, method := range map[string]string{"unfinished": answers, "unread": ignores} {
		t.Run(name, func(t *testing.T) {
			s := startTarget(t)
			r := s.dialRudely()
			for range 24 {
				r.send(r.open(method), request[:len(request)-1], false)
			}
			r.flush()
			s.holdsAtMost("arriving_bytes", 2*mib+leewayBytes)
			s.awaitAtLeast("connections_dropped_total", 1)
			s.logged("not yet read, and there is too much (--max-call-bytes)")
			s.awaitNothingHeld()
		})
	}
}

func TestUnfinishedRequestsKeepTheirRoomOnlyUntilAnotherNeedsIt(t *testing.T) {
	s, request := startTarget(t), framed(sized(mib))
	for range 3 {
		r := s.dialRudely()
		r.send(r.open(answers), request[:700<<10], false)
		r.flush()
	}
	s.awaitAtLeast("arriving_bytes", 2*mib)
	s.servesSmallCalls()
	assert.Zero(t, s.metric("connections_dropped_total"))

	require.NoError(t, s.dial().Invoke(s.patient(), answers, sized(8*mib), new(testpb.SimpleResponse)))
	assert.Positive(t, s.metric("connections_dropped_total"))
	s.logged("others wait for the room (--max-call-bytes)")
}

func TestManyConnectionsWithUnfinishedRequestsArePaused(t *testing.T) {
	s, request := startTarget(t), framed(sized(2*mib))
	// All connect first, since an even share is larger while there are fewer.
	senders := make([]*rude, 32)
	for i := range senders {
		senders[i] = s.dialRudely()
		senders[i].flush()
	}
	for _, r := range senders {
		go r.send(r.open(answers), request[:len(request)-1], false)
	}
	s.awaitAtLeast("connections_paused", 16)
	s.holdsAtMost("arriving_bytes", 6*mib)
	s.servesSmallCalls()
}

func TestSendersOfMoreThanThereIsRoomForTakeTurns(t *testing.T) {
	s, request := startTarget(t), sized(mib)
	var senders sync.WaitGroup
	for range 24 {
		conn := s.dial()
		require.NoError(t, conn.Invoke(s.patient(), answers, sized(0), new(testpb.SimpleResponse)))
		for range 3 { // whose frames alternate
			ctx := s.patient()
			senders.Go(func() { assert.NoError(t, conn.Invoke(ctx, answers, request, new(testpb.SimpleResponse))) })
		}
	}
	senders.Wait()
	s.awaitNothingHeld()
	assert.Zero(t, s.metric("connections_dropped_total"))
}

func TestTinyFramesCountForWhatTheyCost(t *testing.T) {
	s := startTarget(t)
	r := s.dialRudely()
	stream := r.open(answers)
	for _, b := range framed(sized(mib))[:1000] {
		r.send(stream, []byte{b}, false)
	}
	s.awaitAtLeast("arriving_bytes", 1000*frameOverhead)
}

func TestAFloodOfCallsShutsOutOnlyItsMaker(t *testing.T) {
	s := startTarget(t)
	greedy, modest := s.dial(), s.dial()
	require.NoError(t, modest.Invoke(s.patient(), answers, sized(0), new(testpb.SimpleResponse)))
	ctx, giveUp := context.WithCancel(s.patient())
	defer giveUp()
	var err error
	for calls := 0; err == nil; calls++ {
		require.LessOrEqual(t, calls, 16*mib/callBytes)
		stream, openErr := testpb.NewTestServiceClient(greedy).FullDuplexCall(ctx)
		require.NoError(t, openErr)
		_ = stream.Send(&testpb.StreamingOutputCallRequest{}) // Recv says why
		_, err = stream.Recv()
	}
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	require.ErrorContains(t, err, "--max-call-bytes")
	assert.Positive(t, s.metric("calls_refused_total"))
	s.logged("refusing calls")
	s.servesSmallCalls()
	giveUp()
	s.awaitNothingHeld()
	assert.Zero(t, s.metric("connections_dropped_total"))
}

func TestHeadersAreBoundedInSum(t *testing.T) {
	s, padding := startTarget(t), strings.Repeat("~", 15<<10)
	r := s.dialRudely()
	for range 4000 {
		r.open(ignores, "padding", padding)
	}
	r.flush()
	s.holdsAtMost("call_bytes", 16*mib+leewayBytes)
	assert.Positive(t, s.metric("calls_refused_total"))
	s.servesSmallCalls()
}

func TestACallThatWasResetCountsUntilItsHandlerReturns(t *testing.T) {
	s, request := startTarget(t), framed(sized(mib))
	letGo := sync.OnceFunc(func() { close(s.letGo) })
	defer letGo()
	r := s.dialRudely()
	for i := range 64 {
		stream := r.open(lingers)
		r.send(stream, request, true)
		// A request is counted a moment before its handler has it, and a reset in between ends the call.
		require.Eventually(t, func() bool { return s.lingering.Load() >= int64(min(i+1, 16)) }, patience, poll)
		_ = r.WriteRSTStream(stream, http2.ErrCodeCancel)
	}
	r.flush()
	assert.Greater(t, s.metric("call_bytes"), float64(16*mib))
	s.holdsAtMost("call_bytes", 18*mib)
	letGo()
	s.awaitNothingHeld()
}

func TestSmallRepliesAreBoundedInSum(t *testing.T) {
	s, request := startTarget(t), framed(&testpb.SimpleRequest{ResponseSize: 60 << 10})
	for range 8 {
		r := s.dialRudely()
		for range 80 {
			r.send(r.open(answers), request, true)
		}
		r.flush()
	}
	s.awaitAtLeast("connections_dropped_total", 7)
	s.holdsAtMost("queued_reply_bytes", 8*mib)
	s.logged("the most replies queued, and there are too many (--max-reply-bytes)")
	s.servesSmallCalls()
}

func TestUntakenRepliesKeepTheirRoomOnlyUntilAnotherNeedsIt(t *testing.T) {
	s, request := startTarget(t), framed(&testpb.SimpleRequest{ResponseSize: 60 << 10})
	for _, replies := range []int{80, 8} { // over the limit alone, and far from it
		r := s.dialRudely()
		for range replies {
			r.send(r.open(answers), request, true)
		}
	}
	s.awaitAtLeast("queued_reply_bytes", 88*60<<10)
	reader, ctx := testpb.NewTestServiceClient(s.dial()), s.patient()
	read := func() error {
		_, err := reader.EmptyCall(ctx, &testpb.Empty{})
		return err
	}
	require.ErrorContains(t, read(), "put off")
	require.Eventually(t, func() bool { return read() == nil }, patience, poll)
	assert.Equal(t, 1.0, s.metric("connections_dropped_total"))
	s.logged("others' reads are put off (--max-reply-bytes)")
}

func TestEveryWayForACallToEndGivesItsRoomBack(t *testing.T) {
	s, request := startTarget(t), framed(&testpb.SimpleRequest{ResponseSize: 100, Payload: sized(20 << 10).GetPayload()})
	r := s.dialRudely()
	r.send(r.open("/no.Such/Method"), request, true)
	r.send(r.open("malformed"), request, false)
	r.send(r.open(answers, "grpc-encoding", "unknown"), request, false)
	r.send(r.open(answers, "grpc-timeout", "0n"), request, true)
	r.send(r.open(ignores, "grpc-timeout", "5m"), request, false)
	r.send(r.open(answers), []byte{0, 0xff, 0, 0, 0}, false)
	r.send(r.open(answers), []byte{0, 0, 0, 0, 1, 0xff}, true)
	r.send(r.open(answers), request[:100], true)
	for _, method := range []string{answers, echoes, ignores} {
		stream := r.open(method)
		r.send(stream, request[:len(request)-1], false)
		_ = r.WriteRSTStream(stream, http2.ErrCodeCancel)
		r.send(stream, request, false)
	}
	r.flush()
	s.awaitNothingHeld()

	unanswered := r.open(answers)
	r.send(unanswered, request, true)
	s.awaitAtLeast("queued_reply_bytes", 100+replyOverhead)
	_ = r.WriteRSTStream(unanswered, http2.ErrCodeCancel)
	s.awaitNothingHeld()
	assert.Equal(t, 1.0, s.metric("connections"))

	_ = r.WriteDataPadded(r.open(echoes), false, framed(sized(10)), make([]byte, 200))
	s.awaitAtLeast("queued_reply_bytes", 1)
	s.awaitNone("arriving_bytes")
	require.NoError(t, r.Close())
	s.awaitNothingHeld()
}

func TestALongLivedStreamKeepsNothingOfItsPast(t *testing.T) {
	s := startTarget(t)
	stream, err := testpb.NewTestServiceClient(s.dial()).FullDuplexCall(s.patient())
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
	s.awaitNone("arriving_bytes", "queued_reply_bytes")
	require.Eventually(t, func() bool { return s.metric("call_bytes") < callBytes+1<<10 }, patience, poll)
}
