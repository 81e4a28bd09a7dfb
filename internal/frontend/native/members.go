package native

import (
	"context"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (s *storeService) ListMembers(ctx context.Context, _ *pb.ListMembers) (*pb.MemberList, error) {
	resp, err := s.Do(ctx, ops.ListMembers())
	return resp.GetMembers(), err
}

func (s *storeService) ChangeMembers(ctx context.Context, change *pb.MemberChange) (*pb.MemberList, error) {
	resp, err := s.Do(ctx, ops.ChangeMembers(change))
	return resp.GetMembers(), err
}
