package member_test

import (
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
	"github.com/muster/muster/server"
	"github.com/muster/muster/server/member"
)

// TestMain holds every member and client of these tests to leaving no goroutine behind.
func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func dialTCP(t *testing.T, address string) net.Conn {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(membertest.Timeout)))
	return conn
}

func httpGet(t *testing.T, endpoint, path string) (code int, body string) {
	t.Helper()
	req, err := http.NewRequestWithContext(membertest.Context(t), http.MethodGet, "http://"+endpoint+path, nil)
	require.NoError(t, err)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp.StatusCode, string(text)
}

func TestHealthAndMetricsFollowTheQuorum(t *testing.T) {
	t.Parallel()
	cluster := membertest.Start(t, 3)
	leader := cluster.Leader()
	endpoint := cluster.Endpoints()[leader]
	health := healthpb.NewHealthClient(membertest.Dial(t, endpoint))
	verdicts, err := health.Watch(membertest.Context(t), &healthpb.HealthCheckRequest{Service: "muster.v1.StoreService"})
	require.NoError(t, err)
	verdict, err := verdicts.Recv()
	require.NoError(t, err)
	assert.Equal(t, healthpb.HealthCheckResponse_SERVING, verdict.GetStatus())
	_, err = health.Check(membertest.Context(t), &healthpb.HealthCheckRequest{Service: "unheard.Of"})
	assert.Equal(t, codes.NotFound, status.Code(err))

	code, body := httpGet(t, endpoint, "/health")
	assert.Equal(t, http.StatusOK, code)
	assert.JSONEq(t, `{"health":"true","reason":""}`, body)
	_, body = httpGet(t, endpoint, "/metrics")
	for _, line := range []string{"etcd_server_is_leader 1", "etcd_server_has_leader 1", "go_goroutines ", "process_start_time_seconds "} {
		assert.Contains(t, body, "\n"+line)
	}

	cluster.Stop((leader + 1) % 3)
	cluster.Stop((leader + 2) % 3)
	verdict, err = verdicts.Recv()
	require.NoError(t, err)
	assert.Equal(t, healthpb.HealthCheckResponse_NOT_SERVING, verdict.GetStatus())
	code, body = httpGet(t, endpoint, "/health")
	assert.Equal(t, http.StatusServiceUnavailable, code)
	assert.Contains(t, body, `"health":"false","reason":"RAFT NO LEADER"`)
	code, _ = httpGet(t, endpoint, "/health?serializable=true")
	assert.Equal(t, http.StatusOK, code)
}

func TestStrayBytesCloseOnlyTheirOwnConnection(t *testing.T) {
	t.Parallel()
	const http2Preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
	cluster := membertest.Start(t, 3)
	c, leader := cluster.Client(), cluster.Leader()
	watcher, err := c.Watch(membertest.Context(t), "k", client.WatchOptions{})
	require.NoError(t, err)

	for name, stray := range map[string]string{
		"text":            strings.Repeat("hello? ", 20),
		"TLS":             "\x16\x03\x01\x02\x00" + strings.Repeat("\x01", 512),
		"all ones":        strings.Repeat("\xff", 512),
		"zeros":           strings.Repeat("\x00", 512),
		"absurd frame":    http2Preface + "\xff\xff\xff\x04\x00\x00\x00\x00\x00" + strings.Repeat("x", 512),
		"absurd header":   "GET /health HTTP/1.1\r\nX: " + strings.Repeat("x", 100<<10),
		"absurd HTTP len": "POST /health HTTP/1.1\r\nHost: h\r\nContent-Length: 99999999999999999999\r\n\r\n",
	} {
		for _, address := range []string{cluster.Endpoints()[leader], cluster.PeerAddress(leader)} {
			conn := dialTCP(t, address)
			_, _ = io.WriteString(conn, stray) // the member may hang up before the end
			_, err := io.Copy(io.Discard, conn)
			require.NotErrorIs(t, err, os.ErrDeadlineExceeded, "%s on %s", name, address)
		}
	}

	require.NoError(t, c.Set(membertest.Context(t), "k", []byte("still here")))
	events, err := watcher.Next()
	require.NoError(t, err)
	assert.Equal(t, "still here", string(events[0].Value))
}

func TestCloseEndsEveryKindOfConnection(t *testing.T) {
	t.Parallel()
	cluster := membertest.Start(t, 1)
	endpoint, c := cluster.Endpoints()[0], cluster.Client()
	var stalled []net.Conn
	for _, greeting := range []string{"", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "GET /health HTTP/1.1\r\n"} {
		conn := dialTCP(t, endpoint)
		_, err := io.WriteString(conn, greeting)
		require.NoError(t, err)
		stalled = append(stalled, conn)
	}
	store, waited := musterrpc.NewStoreServiceClient(membertest.Dial(t, endpoint)), make(chan error)
	go func() {
		_, err := store.Wait(t.Context(), &pb.WaitRequest{Keys: [][]byte{[]byte("never")}})
		waited <- err
	}()
	require.Eventually(t, func() bool {
		resp, _ := c.Do(t.Context(), &pb.Request{Body: &pb.Request_ListWaits{ListWaits: &pb.ListWaits{}}})
		return resp.GetWaits().GetTotal() == 1
	}, membertest.Timeout, membertest.Poll)

	cluster.Stop(0)
	assert.Equal(t, codes.Unavailable, status.Code(<-waited))
	for _, conn := range stalled {
		_, err := io.Copy(io.Discard, conn)
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	}
}

func TestFailedStartReleasesItsSockets(t *testing.T) {
	t.Parallel()
	sockets, err := clientport.Listen(t.Context(), "the test", "127.0.0.1:0", "127.0.0.1:0")
	require.NoError(t, err)
	defer clientport.CloseAll(sockets)
	dir, taken := t.TempDir()+"/data", sockets[1].Addr().String()

	_, err = member.Start(t.Context(), member.Config{
		Server: server.Config{Name: "m", DataDir: dir}, ClientListeners: sockets[:1], ListenPeers: []string{taken},
	})
	require.ErrorContains(t, err, "cannot listen for peers on "+taken+": address already in use")
	require.ErrorIs(t, sockets[0].Close(), net.ErrClosed)
	assert.NoDirExists(t, dir)
}

func TestGrpcurlNeedsOnlyReflection(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	program := needs.Program(t, "grpcurl")
	endpoint := membertest.Start(t, 1).Endpoints()[0]
	grpcurl := func(data, verb string) (string, error) {
		output, err := exec.CommandContext(membertest.Context(t), program, "-plaintext", "-d", data, endpoint, verb).CombinedOutput()
		return string(output), err
	}

	output, err := grpcurl("", "list")
	require.NoError(t, err, output)
	for _, service := range []string{"muster.v1.StoreService", "muster.v1.StreamService", "grpc.health.v1.Health"} {
		assert.Contains(t, output, service)
	}
	output, err = grpcurl(`{"key":"aGl0cw==","delta":5}`, "muster.v1.StoreService/Add")
	require.NoError(t, err, output)
	assert.JSONEq(t, `{"revision":"2","sum":"5"}`, output)
	output, err = grpcurl(`{"key":"Z29uZQ=="}`, "muster.v1.StoreService/Get")
	require.Error(t, err)
	assert.Contains(t, output, "CODE_KEY_NOT_FOUND")
}

func TestFieldsOfAnotherSchemaNeverReachTheLog(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1).Client()
	req := ops.Batch(ops.Put([]byte("k"), []byte("v"), 0))
	req.ProtoReflect().SetUnknown([]byte{0x08, 0x01}) // the prefix's number, as an integer
	_, err := c.Do(membertest.Context(t), req)
	require.ErrorIs(t, err, client.ErrInvalid)
	require.NoError(t, c.Set(membertest.Context(t), "k", nil))
}

func TestTextThatCannotBeEncodedIsRefusedByTheClient(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1).Client()
	write := ops.Batch(ops.Put([]byte("k"), nil, 0))
	write.Credential = "\xff"
	for _, req := range []*pb.Request{write, ops.Wait(&pb.Wait{Waiter: "\xff"})} {
		_, err := c.Do(membertest.Context(t), req)
		require.ErrorIs(t, err, client.ErrInvalid)
	}
	_, err := c.OpenWatch(membertest.Context(t), &pb.WatchRequest{Key: []byte("k"), Credential: "\xff"}).Recv()
	require.ErrorIs(t, err, client.ErrInvalid)
	require.NoError(t, c.Set(membertest.Context(t), "k", nil))
}
