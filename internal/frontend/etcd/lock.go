package etcd

import (
	"context"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/muster/muster/internal/api/ops"
	recipepb "github.com/muster/muster/proto/etcd"
)

type lockService struct {
	recipepb.UnimplementedLockServer
	*frontend
}

func (s *lockService) Lock(ctx context.Context, r *recipepb.LockRequest) (*recipepb.LockResponse, error) {
	own, revision, err := s.acquire(ctx, r, r.GetName(), nil, r.GetLease())
	switch {
	case err != nil:
		return nil, err
	case own == nil:
		return nil, errLockLost
	}
	return &recipepb.LockResponse{Header: s.recipeHeader(revision), Key: own.GetKey()}, nil
}

func (s *lockService) Unlock(ctx context.Context, r *recipepb.UnlockRequest) (*recipepb.UnlockResponse, error) {
	if len(r.GetKey()) == 0 {
		return nil, rpctypes.ErrGRPCEmptyKey
	}
	resp, err := s.write(ctx, r, ops.Batch(ops.Delete(r.GetKey())))
	if err != nil {
		return nil, err
	}
	return &recipepb.UnlockResponse{Header: s.recipeHeader(resp.GetRevision())}, nil
}
