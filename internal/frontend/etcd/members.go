package etcd

import (
	"context"

	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (s *clusterService) MemberAdd(ctx context.Context, r *etcdpb.MemberAddRequest) (*etcdpb.MemberAddResponse, error) {
	change := ops.NewMember("", r.GetPeerURLs(), r.GetIsLearner())
	members, err := s.changeMembers(ctx, change)
	if err != nil {
		return nil, err
	}
	return &etcdpb.MemberAddResponse{
		Header: s.header(0), Member: etcdMember(ops.FindMember(members, change.GetId())),
		Members: lists.Map(members, etcdMember),
	}, nil
}

func (s *clusterService) MemberRemove(ctx context.Context,
	r *etcdpb.MemberRemoveRequest) (*etcdpb.MemberRemoveResponse, error) {
	// muster's own API accepts the removal of an unknown member, but etcd rejects it.
	member, err := s.member(ctx, r.GetID())
	if err != nil {
		return nil, err
	}
	members, err := s.changeMembers(ctx, &pb.MemberChange{Kind: pb.MemberChange_KIND_REMOVE, Id: member.GetId()})
	return &etcdpb.MemberRemoveResponse{Header: s.header(0), Members: lists.Map(members, etcdMember)}, err
}

func (s *clusterService) MemberUpdate(ctx context.Context,
	r *etcdpb.MemberUpdateRequest) (*etcdpb.MemberUpdateResponse, error) {
	members, err := s.changeMembers(ctx, &pb.MemberChange{
		Kind: pb.MemberChange_KIND_UPDATE, Id: r.GetID(), PeerUrls: r.GetPeerURLs(),
	})
	return &etcdpb.MemberUpdateResponse{Header: s.header(0), Members: lists.Map(members, etcdMember)}, err
}

func (s *clusterService) MemberPromote(ctx context.Context,
	r *etcdpb.MemberPromoteRequest) (*etcdpb.MemberPromoteResponse, error) {
	member, err := s.member(ctx, r.GetID())
	if err != nil {
		return nil, err
	}
	if !member.GetLearner() {
		return nil, rpctypes.ErrGRPCMemberNotLearner
	}
	members, err := s.changeMembers(ctx, &pb.MemberChange{Kind: pb.MemberChange_KIND_PROMOTE, Id: r.GetID()})
	return &etcdpb.MemberPromoteResponse{Header: s.header(0), Members: lists.Map(members, etcdMember)}, err
}

func (s *maintenanceService) MoveLeader(ctx context.Context,
	r *etcdpb.MoveLeaderRequest) (*etcdpb.MoveLeaderResponse, error) {
	_, err := s.changeMembers(ctx, &pb.MemberChange{Kind: pb.MemberChange_KIND_MOVE_LEADER, Id: r.GetTargetID()})
	return &etcdpb.MoveLeaderResponse{Header: s.header(0)}, err
}

var errProxyMembers = unsupported("changing members through a proxy, which poses as a cluster of one; ask a member")

func (f *frontend) member(ctx context.Context, id uint64) (*pb.Member, error) {
	if f.proxyID != 0 {
		return nil, errProxyMembers
	}
	if err := f.require(ctx, auth.Root); err != nil {
		return nil, err
	}
	resp, err := f.call(ctx, ops.ListMembers())
	if err != nil {
		return nil, err
	}
	if member := ops.FindMember(resp.GetMembers().GetMembers(), id); member != nil {
		return member, nil
	}
	return nil, rpctypes.ErrGRPCMemberNotFound
}

func (f *frontend) changeMembers(ctx context.Context, change *pb.MemberChange) ([]*pb.Member, error) {
	if f.proxyID != 0 {
		return nil, errProxyMembers
	}
	if err := f.checkLeader(ctx); err != nil {
		return nil, err
	}
	resp, err := auth.Do(ctx, f.backend, ops.ChangeMembers(change))
	return resp.GetMembers().GetMembers(), memberStatus(change, err)
}

// memberStatus is toStatus for membership changes, where some codes have a more specific etcd error.
func memberStatus(change *pb.MemberChange, err error) error {
	switch code := pb.AsError(err).GetCode(); {
	case change.GetKind() == pb.MemberChange_KIND_MOVE_LEADER &&
		(code == pb.Code_CODE_NOT_FOUND || code == pb.Code_CODE_INVALID):
		return rpctypes.ErrGRPCBadLeaderTransferee
	case code == pb.Code_CODE_NOT_FOUND:
		return rpctypes.ErrGRPCMemberNotFound
	case code == pb.Code_CODE_CONFLICT:
		return rpctypes.ErrGRPCPeerURLExist
	case code == pb.Code_CODE_INVALID:
		return rpctypes.ErrGRPCMemberBadURLs
	case code == pb.Code_CODE_BEHIND:
		return rpctypes.ErrGRPCLearnerNotReady
	case code == pb.Code_CODE_UNSAFE:
		// etcd says only "unhealthy cluster". An operator needs the reason.
		return status.Error(codes.FailedPrecondition, "muster: "+err.Error())
	default:
		return toStatus(err)
	}
}

func etcdMember(m *pb.Member) *etcdpb.Member {
	return &etcdpb.Member{
		ID: m.GetId(), Name: m.GetName(), PeerURLs: m.GetPeerUrls(), ClientURLs: m.GetClientUrls(),
		IsLearner: m.GetLearner(),
	}
}
