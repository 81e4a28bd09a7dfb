package etcd

import (
	"context"

	"github.com/muster/muster/internal/api/ops"
	recipepb "github.com/muster/muster/proto/etcd"
	pb "github.com/muster/muster/proto/muster/v1"
)

type electionService struct {
	recipepb.UnimplementedElectionServer
	*frontend
}

func (s *electionService) Campaign(ctx context.Context,
	r *recipepb.CampaignRequest) (*recipepb.CampaignResponse, error) {
	own, revision, err := s.acquire(ctx, r, r.GetName(), r.GetValue(), r.GetLease())
	switch {
	case err != nil:
		return nil, err
	case own == nil:
		return nil, errNotLeader
	}
	return &recipepb.CampaignResponse{
		Header: s.recipeHeader(revision),
		Leader: &recipepb.LeaderKey{
			Name: r.GetName(), Key: own.GetKey(), Rev: own.GetCreateRevision(), Lease: own.GetLease(),
		},
	}, nil
}

func (s *electionService) Proclaim(ctx context.Context,
	r *recipepb.ProclaimRequest) (*recipepb.ProclaimResponse, error) {
	leader := r.GetLeader()
	if leader == nil {
		return nil, errNoLeaderKey
	}
	put := &pb.Op{Op: &pb.Op_Put{Put: &pb.PutOp{Key: leader.GetKey(), Value: r.GetValue(), KeepLease: true}}}
	resp, err := s.write(ctx, r, ifStillLeader(leader, put))
	switch {
	case err != nil:
		return nil, err
	case !resp.GetTxn().GetSucceeded():
		return nil, errNotLeader
	}
	return &recipepb.ProclaimResponse{Header: s.recipeHeader(resp.GetRevision())}, nil
}

// Resign succeeds even if the caller is no longer the leader.
func (s *electionService) Resign(ctx context.Context, r *recipepb.ResignRequest) (*recipepb.ResignResponse, error) {
	leader := r.GetLeader()
	if leader == nil {
		return nil, errNoLeaderKey
	}
	resp, err := s.write(ctx, r, ifStillLeader(leader, ops.Delete(leader.GetKey())))
	if err != nil {
		return nil, err
	}
	return &recipepb.ResignResponse{Header: s.recipeHeader(resp.GetRevision())}, nil
}

func ifStillLeader(leader *recipepb.LeaderKey, op *pb.Op) *pb.Request {
	return ops.Txn(&pb.Txn{Compares: createdAt(leader.GetKey(), leader.GetRev()), Success: []*pb.Op{op}})
}

func (s *electionService) Leader(ctx context.Context, r *recipepb.LeaderRequest) (*recipepb.LeaderResponse, error) {
	resp, err := s.call(ctx, ops.Batch(firstInQueue(r.GetName())))
	leader := ops.Found(ops.First(resp))
	switch {
	case err != nil:
		return nil, err
	case leader == nil:
		return nil, errNoLeader
	}
	return s.leaderResponse(resp.GetRevision(), leader), nil
}

func (s *electionService) Observe(r *recipepb.LeaderRequest, stream recipepb.Election_ObserveServer) error {
	return s.serveStream(stream.Context(), func(ctx context.Context, end func(error)) {
		go func() { end(s.observe(ctx, r.GetName(), stream)) }()
	})
}

func (s *electionService) observe(ctx context.Context, name []byte, stream recipepb.Election_ObserveServer) error {
	var reported *pb.KeyValue
	report := func(revision int64, leader *pb.KeyValue) error {
		if leader.GetModRevision() == reported.GetModRevision() &&
			string(leader.GetKey()) == string(reported.GetKey()) {
			return nil
		}
		reported = leader
		return stream.Send(s.leaderResponse(revision, leader))
	}
	for {
		resp, err := s.do(ctx, ops.Batch(firstInQueue(name)))
		if err != nil {
			return err
		}
		// If there are no candidates, the first key to appear becomes the leader.
		key, end := queueRange(name)
		leader := ops.Found(ops.First(resp))
		if leader != nil {
			key, end = leader.GetKey(), nil
			if err := report(resp.GetRevision(), leader); err != nil {
				return err
			}
		}
		err = s.follow(ctx, key, end, resp.GetRevision(), func(event *pb.Event) (bool, error) {
			kv := event.GetKv()
			switch {
			case leader != nil && string(kv.GetKey()) != string(leader.GetKey()):
				return false, nil
			case event.GetDeleted():
				return true, nil
			}
			leader = kv
			return false, report(kv.GetModRevision(), kv)
		})
		if err != nil {
			return err
		}
	}
}

func (s *electionService) leaderResponse(revision int64, kv *pb.KeyValue) *recipepb.LeaderResponse {
	return &recipepb.LeaderResponse{Header: s.recipeHeader(revision), Kv: &recipepb.KeyValue{
		Key: kv.GetKey(), Value: kv.GetValue(), Lease: kv.GetLease(),
		CreateRevision: kv.GetCreateRevision(), ModRevision: kv.GetModRevision(), Version: kv.GetVersion(),
	}}
}
