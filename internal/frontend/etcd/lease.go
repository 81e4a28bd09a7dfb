package etcd

import (
	"context"
	"errors"
	"io"

	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// minLeaseSeconds is etcd's minimum TTL with its default election timeout.
	minLeaseSeconds = 2
	// maxRenewalsInFlight is the limit for one stream. At the limit, the stream is not read (backpressure).
	maxRenewalsInFlight = 2048
)

type leaseService struct {
	etcdpb.UnimplementedLeaseServer
	*frontend
}

// grantedSeconds rounds up, because a native lease may be shorter than a second and a TTL of zero means expired.
func grantedSeconds(lease *pb.Lease) int64 { return (lease.GetTtlMs() + 999) / 1000 }

func (s *leaseService) LeaseGrant(ctx context.Context,
	r *etcdpb.LeaseGrantRequest) (*etcdpb.LeaseGrantResponse, error) {
	if r.GetTTL() > request.MaxLeaseTTLMillis/1000 {
		return nil, rpctypes.ErrGRPCLeaseTTLTooLarge
	}
	resp, err := s.call(ctx, ops.Grant(&pb.LeaseGrant{Id: r.GetID(), TtlMs: max(r.GetTTL(), minLeaseSeconds) * 1000}))
	if err != nil {
		return nil, err
	}
	return &etcdpb.LeaseGrantResponse{
		Header: s.header(resp.GetRevision()), ID: resp.GetLease().GetId(), TTL: grantedSeconds(resp.GetLease()),
	}, nil
}

func (s *leaseService) LeaseRevoke(ctx context.Context,
	r *etcdpb.LeaseRevokeRequest) (*etcdpb.LeaseRevokeResponse, error) {
	resp, err := s.call(ctx, ops.Revoke(r.GetID()))
	if err != nil {
		return nil, err
	}
	return &etcdpb.LeaseRevokeResponse{Header: s.header(resp.GetRevision())}, nil
}

func (s *leaseService) LeaseTimeToLive(ctx context.Context,
	r *etcdpb.LeaseTimeToLiveRequest) (*etcdpb.LeaseTimeToLiveResponse, error) {
	resp, err := s.call(ctx, &pb.Request{Body: &pb.Request_LeaseGet{
		LeaseGet: &pb.LeaseGet{Id: r.GetID(), Keys: r.GetKeys()},
	}})
	if errors.Is(err, rpctypes.ErrGRPCLeaseNotFound) {
		header, err := s.localHeader(ctx)
		return &etcdpb.LeaseTimeToLiveResponse{Header: header, ID: r.GetID(), TTL: -1}, err
	}
	if err != nil {
		return nil, err
	}
	lease := resp.GetLease()
	return &etcdpb.LeaseTimeToLiveResponse{
		Header: s.header(resp.GetRevision()), ID: r.GetID(), GrantedTTL: grantedSeconds(lease), Keys: lease.GetKeys(),
		// Round down an exact number of seconds too: some time has passed since cluster time last advanced.
		TTL: max(lease.GetRemainingMs()-1, 0) / 1000,
	}, nil
}

func (s *leaseService) LeaseLeases(ctx context.Context,
	_ *etcdpb.LeaseLeasesRequest) (*etcdpb.LeaseLeasesResponse, error) {
	resp, err := s.call(ctx, &pb.Request{Body: &pb.Request_ListLeases{ListLeases: &pb.ListLeases{}}})
	if err != nil {
		return nil, err
	}
	list := &etcdpb.LeaseLeasesResponse{Header: s.header(resp.GetRevision())}
	for _, lease := range resp.GetLeases().GetLeases() {
		list.Leases = append(list.Leases, &etcdpb.LeaseStatus{ID: lease.GetId()})
	}
	return list, nil
}

type renewal struct {
	done     chan struct{}
	response *etcdpb.LeaseKeepAliveResponse
	err      error
}

// LeaseKeepAlive starts each renewal as it arrives, so that many share a log
// entry, and answers them in the order they came.
func (s *leaseService) LeaseKeepAlive(stream etcdpb.Lease_LeaseKeepAliveServer) error {
	return s.serveStream(stream.Context(), func(ctx context.Context, end func(error)) {
		renewals := make(chan *renewal, maxRenewalsInFlight)
		go func() {
			defer close(renewals)
			if err := s.startRenewals(ctx, stream, renewals); !errors.Is(err, io.EOF) {
				end(err)
			}
		}()
		go func() { end(answerRenewals(stream, renewals)) }()
	})
}

func (s *leaseService) startRenewals(ctx context.Context, stream etcdpb.Lease_LeaseKeepAliveServer,
	renewals chan<- *renewal) error {
	for {
		r, err := stream.Recv()
		if err != nil {
			return err
		}
		started := &renewal{done: make(chan struct{})}
		select {
		case renewals <- started:
		case <-ctx.Done():
			return ctx.Err()
		}
		go func() {
			defer close(started.done)
			started.response, started.err = s.renew(ctx, r.GetID())
		}()
	}
}

func answerRenewals(stream etcdpb.Lease_LeaseKeepAliveServer, renewals <-chan *renewal) error {
	for r := range renewals {
		if <-r.done; r.err != nil {
			return r.err
		}
		if err := stream.Send(r.response); err != nil {
			return err
		}
	}
	return nil
}

func (s *leaseService) renew(ctx context.Context, id int64) (*etcdpb.LeaseKeepAliveResponse, error) {
	resp, err := s.do(ctx, ops.Renew(id))
	if errors.Is(err, rpctypes.ErrGRPCLeaseNotFound) {
		header, err := s.localHeader(ctx)
		return &etcdpb.LeaseKeepAliveResponse{Header: header, ID: id}, err
	}
	return &etcdpb.LeaseKeepAliveResponse{
		Header: s.header(resp.GetRevision()), ID: id, TTL: grantedSeconds(resp.GetLease()),
	}, err
}
