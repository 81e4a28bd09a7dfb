package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/muster/muster/internal/testkit/bubble"
	"github.com/muster/muster/internal/testkit/simnet"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	testTimeout = time.Minute
	testPoll    = 5 * time.Millisecond
)

// testCluster runs members in this process, on real disks.
type testCluster struct {
	t       *testing.T
	ctx     context.Context
	configs []Config
	// sockets open each member's peer port, for one run.
	sockets []func() (net.Listener, error)
	members []*Server
	// network is nil on real sockets.
	network *simnet.Network
	ports   uint16
}

// simulate runs a parallel test in virtual time. Its clusters must come from startSimulated.
func simulate(t *testing.T, test func(*testing.T)) {
	t.Helper()
	t.Parallel()
	bubble.Test(t, func(t *testing.T) {
		// The clock stops with the test, so the closed members' timers must run out before.
		t.Cleanup(func() { time.Sleep(10 * testTimeout) })
		test(t)
	})
}

// startCluster uses real sockets.
func startCluster(t *testing.T, size int, adjust ...func(*Config)) *testCluster {
	t.Helper()
	return startOn(t, nil, size, adjust...)
}

func startSimulated(t *testing.T, size int, adjust ...func(*Config)) *testCluster {
	t.Helper()
	return startOn(t, simnet.New(100*time.Microsecond), size, adjust...)
}

func (c *testCluster) newSocket() (open func() (net.Listener, error), url string) {
	if c.network != nil {
		c.ports++
		address := c.network.Address("members", c.ports)
		open = func() (net.Listener, error) { return c.network.NewProcess("members").Listen(address) }
		return open, "http://" + address
	}
	// It stays open for the whole test, so that a restart finds its port free.
	socket, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = socket.Close() })
	return func() (net.Listener, error) {
		file, err := socket.File()
		require.NoError(c.t, err)
		defer file.Close()
		return net.FileListener(file)
	}, "http://" + socket.Addr().String()
}

func startOn(t *testing.T, network *simnet.Network, size int, adjust ...func(*Config)) *testCluster {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	t.Cleanup(cancel)
	c := &testCluster{t: t, ctx: ctx, members: make([]*Server, size), network: network}
	var peers []Peer
	for i := range size {
		socket, url := c.newSocket()
		c.sockets = append(c.sockets, socket)
		peers = append(peers, Peer{Name: fmt.Sprint("m", i), URLs: []string{url}})
	}
	for _, peer := range peers {
		config := Config{
			Name: peer.Name, DataDir: t.TempDir(), InitialCluster: peers,
			ClientURLs: []string{"http://" + peer.Name + ":2379"},
			Logger:     hclog.New(&hclog.LoggerOptions{Name: peer.Name, Output: t.Output()}),
		}
		if network != nil {
			config.Dial = network.NewProcess("members").Dial
		}
		for _, change := range adjust {
			change(&config)
		}
		c.configs = append(c.configs, config)
	}
	for i := range size {
		t.Cleanup(func() { c.stop(i) })
		c.start(i)
	}
	return c
}

func (c *testCluster) start(i int) *Server {
	listener, err := c.sockets[i]()
	require.NoError(c.t, err)
	config := c.configs[i]
	config.PeerListeners = []net.Listener{listener}
	c.members[i], err = Start(c.ctx, config)
	require.NoError(c.t, err)
	return c.members[i]
}

func (c *testCluster) stop(i int) {
	if c.members[i] != nil {
		require.NoError(c.t, c.members[i].Close())
		c.members[i] = nil
	}
}

func (c *testCluster) leader() int {
	c.t.Helper()
	leader := -1
	require.Eventually(c.t, func() bool {
		for i, member := range c.members {
			if member != nil && member.node.Leadership().Local {
				leader = i
			}
		}
		return leader >= 0
	}, testTimeout, testPoll)
	return leader
}

func (c *testCluster) follower() int { return (c.leader() + 1) % len(c.members) }

func (c *testCluster) do(i int, req *pb.Request) *pb.Response {
	c.t.Helper()
	response, err := c.members[i].Do(c.ctx, req)
	require.NoError(c.t, err)
	return response
}

// persist repeats a request that a slow machine may take longer over than a member holds it.
func (c *testCluster) persist(i int, req *pb.Request) *pb.Response {
	c.t.Helper()
	for {
		response, err := c.members[i].Do(c.ctx, req)
		if !errors.Is(err, context.DeadlineExceeded) || c.ctx.Err() != nil {
			require.NoError(c.t, err)
			return response
		}
	}
}

func (c *testCluster) value(i int, key string) string {
	c.t.Helper()
	for _, kv := range c.do(i, get(key)).GetTxn().GetResults()[0].GetKvs() {
		return string(kv.GetValue())
	}
	return "<missing>"
}

func (c *testCluster) requireSameState() {
	c.t.Helper()
	require.Eventually(c.t, func() bool {
		states := map[[2]uint64]bool{}
		for _, member := range c.members {
			status := member.machine.HashedStatus()
			states[[2]uint64{status.GetAppliedIndex(), status.GetStateHash()}] = true
		}
		return len(states) == 1
	}, testTimeout, testPoll)
}

// entries returns what was proposed for each entry that is in a member's log.
func (c *testCluster) entries(i int) (entries [][]byte) {
	first, err := c.members[i].disk.Log.FirstIndex()
	require.NoError(c.t, err)
	for index := first; index <= c.members[i].node.LastIndex(); index++ {
		data, err := c.members[i].node.Entry(index)
		require.NoError(c.t, err)
		entries = append(entries, data)
	}
	return entries
}

func txnOf(op *pb.Op) *pb.Request {
	return &pb.Request{Body: &pb.Request_Txn{Txn: &pb.Txn{Success: []*pb.Op{op}}}}
}

func get(key string) *pb.Request {
	return txnOf(&pb.Op{Op: &pb.Op_Range{Range: &pb.RangeOp{Key: []byte(key)}}})
}

func put(key string, value []byte) *pb.Request {
	return txnOf(&pb.Op{Op: &pb.Op_Put{Put: &pb.PutOp{Key: []byte(key), Value: value}}})
}

func del(key string) *pb.Request {
	return txnOf(&pb.Op{Op: &pb.Op_Delete{Delete: &pb.DeleteOp{Key: []byte(key)}}})
}

func add(key string) *pb.Request {
	return txnOf(&pb.Op{Op: &pb.Op_Add{Add: &pb.AddOp{Key: []byte(key), Delta: 1}}})
}
