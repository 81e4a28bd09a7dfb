package etcd_test

import (
	"context"
	"fmt"
	"math"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// That answers equal etcd's is shown in cluster-test, against a real one. These
// tests are for what such a comparison cannot see.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// serve puts a front end before any backend, and returns its host:port.
func serve(t *testing.T, b backend.Backend, cfg etcd.Config) string {
	t.Helper()
	listeners, err := clientport.Listen(t.Context(), "clients", "127.0.0.1:0")
	require.NoError(t, err)
	healthy := func() string { return "" }
	port := clientport.New(clientport.Config{Trouble: healthy, Metrics: prometheus.NewRegistry(), Logger: hclog.NewNullLogger()})
	etcd.Register(port, b, healthy, cfg)
	port.Serve(listeners...)
	t.Cleanup(port.Close)
	return listeners[0].Addr().String()
}

// onMemberAndProxy runs a test before each kind of backend.
func onMemberAndProxy(t *testing.T, cfg etcd.Config, test func(t *testing.T, c *membertest.Cluster, addr string)) {
	t.Run("member", func(t *testing.T) {
		t.Parallel()
		c := membertest.Start(t, 1)
		test(t, c, serve(t, c.Server(0), cfg))
	})
	t.Run("proxy", func(t *testing.T) {
		t.Parallel()
		c := membertest.Start(t, 1)
		test(t, c, serve(t, c.Client(), cfg))
	})
}

// dial fixes the windows, which would otherwise grow to hide a reader that has stopped.
func dial(t *testing.T, addr string) *grpc.ClientConn {
	t.Helper()
	return membertest.Dial(t, addr, grpc.WithStaticStreamWindowSize(64<<10), grpc.WithStaticConnWindowSize(4<<20))
}

func connect(t *testing.T, addrs ...string) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(clientv3.Config{Endpoints: addrs, Logger: zap.NewNop(), MaxCallSendMsgSize: math.MaxInt32})
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// pipeline makes n writes, many at a time but applied in order.
func pipeline(ctx context.Context, b backend.Backend, n int, write func(i int) *pb.Request) error {
	const together = 100
	for from := 0; from < n; from += together {
		var waits []func() (*pb.Response, error)
		for i := from; i < min(from+together, n); i++ {
			waits = append(waits, b.Start(ctx, write(i)))
		}
		var failure error
		for _, wait := range waits {
			if _, err := wait(); err != nil {
				failure = err
			}
		}
		if failure != nil {
			return failure
		}
	}
	return nil
}

// putKey writes the keys k0000 to k<keys-1> in turn.
func putKey(keys int, value []byte) func(int) *pb.Request {
	return func(i int) *pb.Request { return ops.Batch(ops.Put(fmt.Appendf(nil, "k%04d", i%keys), value, 0)) }
}

func memberStatus(t *testing.T, b backend.Backend) *pb.Status {
	t.Helper()
	resp, err := b.Do(membertest.Context(t), ops.Status(&pb.GetStatus{}))
	require.NoError(t, err)
	return resp.GetStatus()
}
