// Package etcd serves etcd's v3 API from a backend, over gRPC and as JSON, with
// etcd's revisions, codes and error texts. docs/etcd.md lists the differences.
package etcd

import (
	"cmp"
	"context"
	"time"

	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/weakcache"
	recipepb "github.com/muster/muster/proto/etcd"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The defaults are etcd's.
const (
	DefaultMaxRequestBytes  = 1536 << 10
	DefaultMaxTxnOps        = 128
	DefaultProgressInterval = 10 * time.Minute
)

// Config holds the settings that etcd has. Zero means the default.
type Config struct {
	// MaxRequestBytes bounds an encoded write.
	MaxRequestBytes int
	// MaxTxnOps limits the length of each list in a transaction, added to the lengths of the enclosing lists.
	MaxTxnOps int
	// ProgressInterval is how long a watcher with progress_notify may be idle before it gets a notification.
	ProgressInterval time.Duration
	// ProxyAddress is set only by a proxy, to the host:port that it listens on. The proxy then presents itself as a
	// one-member cluster, so that clients that follow MemberList keep using it.
	ProxyAddress string
	// ProxyTLS is set if ProxyAddress uses TLS.
	ProxyTLS bool
}

// frontend is what the services share.
type frontend struct {
	Config
	backend backend.Backend
	trouble func() string
	proxyID uint64 // zero on a member
	// converted has the long lists of events that watchers are sending.
	converted weakcache.Cache[eventsKey, []*mvccpb.Event]
}

// Register adds etcd's services and HTTP routes to a port. trouble returns why the backend cannot serve, or "".
func Register(port *clientport.Port, b backend.Backend, trouble func() string, cfg Config) {
	cfg.MaxRequestBytes = cmp.Or(cfg.MaxRequestBytes, DefaultMaxRequestBytes)
	cfg.MaxTxnOps = cmp.Or(cfg.MaxTxnOps, DefaultMaxTxnOps)
	cfg.ProgressInterval = cmp.Or(cfg.ProgressInterval, DefaultProgressInterval)
	f := &frontend{Config: cfg, backend: b, trouble: trouble, proxyID: proxyID(cfg.ProxyAddress)}

	etcdpb.RegisterKVServer(port.GRPC, &kvService{frontend: f})
	etcdpb.RegisterWatchServer(port.GRPC, &watchService{frontend: f})
	etcdpb.RegisterLeaseServer(port.GRPC, &leaseService{frontend: f})
	etcdpb.RegisterClusterServer(port.GRPC, &clusterService{frontend: f})
	etcdpb.RegisterMaintenanceServer(port.GRPC, &maintenanceService{frontend: f})
	etcdpb.RegisterAuthServer(port.GRPC, &authService{frontend: f})
	recipepb.RegisterLockServer(port.GRPC, &lockService{frontend: f})
	recipepb.RegisterElectionServer(port.GRPC, &electionService{frontend: f})
	f.registerHTTP(port)
}

// call is do for the first request of a gRPC call. It honours the hasleader metadata.
func (f *frontend) call(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if err := f.checkLeader(ctx); err != nil {
		return nil, err
	}
	return f.do(ctx, req)
}

// write is like call, but first applies etcd's size limit to the message that the client sent.
func (f *frontend) write(ctx context.Context, sent proto.Message, req *pb.Request) (*pb.Response, error) {
	if proto.Size(sent) > f.MaxRequestBytes {
		return nil, rpctypes.ErrGRPCRequestTooLarge
	}
	return f.call(ctx, req)
}

// do runs a request as ctx's caller, and returns etcd's errors.
func (f *frontend) do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	resp, err := auth.Do(ctx, f.backend, req)
	return resp, toStatus(err)
}

// localRevision is the revision that the member has reached. It needs no quorum.
func (f *frontend) localRevision(ctx context.Context) (int64, error) {
	req := ops.Batch()
	req.Serializable = true
	resp, err := f.do(ctx, req)
	return resp.GetRevision(), err
}

// localHeader returns the header for a response that has no revision of its own.
func (f *frontend) localHeader(ctx context.Context) (*etcdpb.ResponseHeader, error) {
	revision, err := f.localRevision(ctx)
	return f.header(revision), err
}

func (f *frontend) header(revision int64) *etcdpb.ResponseHeader {
	cluster, member, term := f.backend.Identity()
	return &etcdpb.ResponseHeader{
		ClusterId: cluster, MemberId: cmp.Or(f.proxyID, member), Revision: revision, RaftTerm: term,
	}
}
