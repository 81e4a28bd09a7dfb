package driver

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync/atomic"
	"time"

	etcd "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// redialPause is short, so that a restarted member is found quickly.
const redialPause = 100 * time.Millisecond

var redialSoon = grpc.WithConnectParams(grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: redialPause, Multiplier: 1, MaxDelay: redialPause},
	MinConnectTimeout: 5 * time.Second,
})

func WithDialer(dial Dial) grpc.DialOption {
	return grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		return dial(ctx, "tcp", address)
	})
}

// refusals are the errors that the model must also produce. After any other error, the outcome is unknown.
var refusals = map[string]pb.Code{
	rpctypes.ErrLeaseNotFound.Error(): pb.Code_CODE_LEASE_NOT_FOUND,
	rpctypes.ErrLeaseExist.Error():    pb.Code_CODE_LEASE_EXISTS,
	rpctypes.ErrCompacted.Error():     pb.Code_CODE_COMPACTED,
	rpctypes.ErrFutureRev.Error():     pb.Code_CODE_FUTURE_REVISION,
	rpctypes.ErrDuplicateKey.Error():  pb.Code_CODE_INVALID,
}

// EtcdStore speaks etcd's KV, Lease and Watch services.
type EtcdStore struct {
	conns []*grpc.ClientConn
	turn  atomic.Uint64
	// library owns the one connection of a store from DialClientv3.
	library *clientv3.Client
}

// DialClientv3 returns a store whose calls go through etcd's own Go client, which spreads them over
// the given host:ports and resends them by its default rules.
func DialClientv3(dial Dial, endpoints ...string) (*EtcdStore, error) {
	library, err := clientv3.New(clientv3.Config{
		Endpoints: endpoints, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{redialSoon, WithDialer(dial)},
	})
	if err != nil {
		return nil, err
	}
	// The rules are an interceptor on this connection, and treat every call as they do a Put. clientv3.Lease
	// would also resend a grant whose connection broke, which no server can make safe.
	return &EtcdStore{conns: []*grpc.ClientConn{library.ActiveConnection()}, library: library}, nil
}

// DialEtcd returns a store for the given host:ports, without waiting for them. It never retries a call, and moves to
// the next endpoint when one fails.
func DialEtcd(dial Dial, endpoints ...string) (*EtcdStore, error) {
	s := &EtcdStore{}
	for _, endpoint := range endpoints {
		conn, err := grpc.NewClient("passthrough:///"+endpoint,
			grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
			redialSoon, WithDialer(dial))
		if err != nil {
			return nil, errors.Join(err, s.Close())
		}
		conn.Connect()
		s.conns = append(s.conns, conn)
	}
	return s, nil
}

func (s *EtcdStore) Close() (err error) {
	if s.library != nil {
		return s.library.Close()
	}
	for _, conn := range s.conns {
		err = errors.Join(err, conn.Close())
	}
	return err
}

// attempt runs call on a connection that is up.
func (s *EtcdStore) attempt(ctx context.Context, call func(*grpc.ClientConn) error) error {
	turn := s.turn.Load()
	conn := s.conns[turn%uint64(len(s.conns))]
	conn.Connect()
	state := conn.GetState()
	for (state == connectivity.Idle || state == connectivity.Connecting) && conn.WaitForStateChange(ctx, state) {
		conn.Connect()
		state = conn.GetState()
	}
	if state != connectivity.Ready {
		s.turn.CompareAndSwap(turn, turn+1)
		return notSent(fmt.Errorf("the connection to %s is not up", conn.Target()))
	}
	err := call(conn)
	if err == nil {
		return nil
	}
	if code, refused := refusals[status.Convert(err).Message()]; refused {
		return pb.Errorf(code, "%v", err)
	}
	s.turn.CompareAndSwap(turn, turn+1)
	return unanswered(err)
}

// Do runs a transaction of ranges, puts and deletes, or grants, renews or revokes a lease.
func (s *EtcdStore) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	response := &pb.Response{}
	err := s.attempt(ctx, func(conn *grpc.ClientConn) (err error) {
		leases := etcd.NewLeaseClient(conn)
		switch body := req.GetBody().(type) {
		case *pb.Request_Txn:
			response, err = etcdScope{keyrange.ScopeOf(req.GetPrefix())}.run(ctx, etcd.NewKVClient(conn), body.Txn)
		case *pb.Request_LeaseGrant:
			var granted *etcd.LeaseGrantResponse
			granted, err = leases.LeaseGrant(ctx, &etcd.LeaseGrantRequest{
				ID: body.LeaseGrant.GetId(), TTL: body.LeaseGrant.GetTtlMs() / 1000,
			})
			response.Lease = &pb.Lease{Id: granted.GetID(), TtlMs: granted.GetTTL() * 1000}
		case *pb.Request_LeaseRevoke:
			_, err = leases.LeaseRevoke(ctx, &etcd.LeaseRevokeRequest{ID: body.LeaseRevoke.GetId()})
		case *pb.Request_LeaseRenew:
			err = keepAliveOnce(ctx, leases, body.LeaseRenew.GetId())
		default:
			panic(fmt.Sprintf("etcd has no request %T", body))
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return response, nil
}

func keepAliveOnce(ctx context.Context, leases etcd.LeaseClient, id int64) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := leases.LeaseKeepAlive(ctx)
	if err != nil {
		return err
	}
	if err := stream.Send(&etcd.LeaseKeepAliveRequest{ID: id}); err != nil {
		return err
	}
	renewed, err := stream.Recv()
	if err == nil && renewed.GetTTL() <= 0 {
		return rpctypes.ErrGRPCLeaseNotFound
	}
	return err
}
