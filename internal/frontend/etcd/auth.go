package etcd

import (
	"context"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/muster/muster/internal/ops"
)

// authService answers as an etcd without authentication does, after which
// clients that were given a password carry on without it.
type authService struct {
	etcdserverpb.UnimplementedAuthServer
	*frontend
}

func (s *authService) Authenticate(context.Context, *etcdserverpb.AuthenticateRequest) (*etcdserverpb.AuthenticateResponse, error) {
	return nil, rpctypes.ErrGRPCAuthNotEnabled
}

func (s *authService) AuthStatus(ctx context.Context, _ *etcdserverpb.AuthStatusRequest) (*etcdserverpb.AuthStatusResponse, error) {
	resp, err := s.call(ctx, ops.Batch())
	if err != nil {
		return nil, err
	}
	return &etcdserverpb.AuthStatusResponse{Header: s.header(resp.GetRevision()), AuthRevision: 1}, nil
}
