package etcd

import (
	"context"
	"net/netip"
	"os"

	"github.com/cespare/xxhash/v2"
	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

type clusterService struct {
	etcdpb.UnimplementedClusterServer
	*frontend
}

func (s *clusterService) MemberList(ctx context.Context,
	r *etcdpb.MemberListRequest) (*etcdpb.MemberListResponse, error) {
	barrier := ops.Batch()
	barrier.Serializable = !r.GetLinearizable()
	if _, err := s.call(ctx, barrier); err != nil {
		return nil, err
	}
	list := &etcdpb.MemberListResponse{Header: s.header(0)}
	if s.proxyID != 0 {
		scheme := "http://"
		if s.ProxyTLS {
			scheme = "https://"
		}
		list.Members = []*etcdpb.Member{{
			ID: s.proxyID, Name: "muster-proxy", ClientURLs: []string{scheme + s.reachedAt(ctx)},
		}}
		return list, nil
	}
	resp, err := s.do(ctx, ops.Status(&pb.GetStatus{}))
	if err != nil {
		return nil, err
	}
	list.Members = lists.Map(resp.GetStatus().GetMembers(), etcdMember)
	return list, nil
}

// proxyID returns a member id that is stable across restarts and differs between proxies.
func proxyID(address string) uint64 {
	if address == "" {
		return 0
	}
	host, _ := os.Hostname() // on an error, the address is enough
	return xxhash.Sum64String(host+" "+address) | 1
}

// reachedAt returns the proxy's address or, if it listens on all interfaces, the address that the caller used.
func (f *frontend) reachedAt(ctx context.Context) string {
	if address, err := netip.ParseAddrPort(f.ProxyAddress); err == nil && address.Addr().IsUnspecified() {
		for _, name := range []string{"x-forwarded-host", ":authority"} { // the gateway sets the first
			if values := metadata.ValueFromIncomingContext(ctx, name); len(values) > 0 {
				return values[0]
			}
		}
	}
	return f.ProxyAddress
}
