package etcd

import (
	"cmp"
	"context"
	"encoding/binary"

	"github.com/cespare/xxhash/v2"
	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Clients enable features by these versions, so they are those of the etcd release that muster emulates.
const (
	ServerVersion  = "3.7.4"
	clusterVersion = "3.7.0"
)

type maintenanceService struct {
	etcdpb.UnimplementedMaintenanceServer
	*frontend
}

func (s *maintenanceService) Status(ctx context.Context, _ *etcdpb.StatusRequest) (*etcdpb.StatusResponse, error) {
	resp, err := s.call(ctx, ops.Status(&pb.GetStatus{}))
	if err != nil {
		return nil, err
	}
	status := resp.GetStatus()
	size := status.GetUsedBytes()
	answer := &etcdpb.StatusResponse{
		Header: s.header(status.GetRevision()), Version: ServerVersion, StorageVersion: clusterVersion,
		DbSize: size, DbSizeInUse: size, DbSizeQuota: status.GetQuotaBytes(),
		DowngradeInfo: &etcdpb.DowngradeInfo{}, RaftTerm: status.GetTerm(), RaftIndex: status.GetCommitIndex(),
		RaftAppliedIndex: status.GetAppliedIndex(),
	}
	answer.IsLearner = s.proxyID == 0 && ops.FindMember(status.GetMembers(), status.GetMemberId()).GetLearner()
	if status.GetLeaderId() == 0 {
		answer.Errors = append(answer.Errors, rpctypes.ErrNoLeader.Error())
	} else {
		answer.Leader = cmp.Or(s.proxyID, status.GetLeaderId())
	}
	for _, alarm := range status.GetAlarms() {
		answer.Errors = append(answer.Errors, alarmMember(alarm).String())
	}
	if status.GetTrouble() != "" {
		answer.Errors = append(answer.Errors, status.GetTrouble())
	}
	return answer, nil
}

// Defragment has nothing to do: keys live in memory, and the log is deleted by whole files.
func (s *maintenanceService) Defragment(ctx context.Context,
	_ *etcdpb.DefragmentRequest) (*etcdpb.DefragmentResponse, error) {
	return &etcdpb.DefragmentResponse{}, s.require(ctx, auth.Root)
}

// Hash covers the member's whole state, so it is equal on members at the same log index.
func (s *maintenanceService) Hash(ctx context.Context, _ *etcdpb.HashRequest) (*etcdpb.HashResponse, error) {
	resp, err := s.call(ctx, ops.Status(&pb.GetStatus{Hash: true}))
	if err != nil {
		return nil, err
	}
	return &etcdpb.HashResponse{
		Header: s.header(resp.GetRevision()), Hash: uint32(resp.GetStatus().GetStateHash()),
	}, nil
}

// HashKV covers the member's keys as they were at a revision.
func (s *maintenanceService) HashKV(ctx context.Context, r *etcdpb.HashKVRequest) (*etcdpb.HashKVResponse, error) {
	if err := s.require(ctx, auth.Root); err != nil {
		return nil, err
	}
	digest := xxhash.New()
	all := &pb.RangeOp{End: []byte(keyrange.ToEnd), Revision: max(r.GetRevision(), 0)}
	var numbers []byte
	summary, err := s.scan(ctx, all, true, func(page []*pb.KeyValue) error {
		for _, kv := range page {
			numbers = numbers[:0]
			for _, n := range [...]int64{
				int64(len(kv.GetKey())), int64(len(kv.GetValue())), kv.GetCreateRevision(), kv.GetModRevision(),
				kv.GetVersion(), kv.GetLease(),
			} {
				numbers = binary.AppendVarint(numbers, n)
			}
			for _, field := range [...][]byte{numbers, kv.GetKey(), kv.GetValue()} {
				_, _ = digest.Write(field) // it cannot fail
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	resp, err := s.do(ctx, ops.Status(&pb.GetStatus{}))
	if err != nil {
		return nil, err
	}
	const neverCompacted = -1
	return &etcdpb.HashKVResponse{
		Header: s.header(summary.GetRevision()), Hash: uint32(digest.Sum64()),
		HashRevision:    cmp.Or(all.GetRevision(), summary.GetRevision()),
		CompactRevision: cmp.Or(resp.GetStatus().GetCompactedRevision(), neverCompacted),
	}, nil
}
