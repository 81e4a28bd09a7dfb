package native

import (
	"context"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/grpcerr"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

// asCaller is a backend for code that makes its own requests on a caller's behalf.
type asCaller struct{ backend.Backend }

func (b asCaller) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	return auth.Do(ctx, b.Backend, req)
}

func (s *storeService) Login(ctx context.Context, req *pb.Login) (*pb.AuthResult, error) {
	resp, err := s.Do(ctx, auth.Login(req.GetUser(), req.GetPassword()))
	return resp.GetAuth(), err
}

func (s *storeService) SetPassword(ctx context.Context, req *pb.SetPasswordRequest) (*pb.Response, error) {
	hash, err := auth.HashFor(ctx, s.backend, req.GetPassword())
	if err != nil {
		return nil, grpcerr.ToStatus(err)
	}
	cmd := &pb.AuthCommand{Action: pb.AuthCommand_ACTION_SET_PASSWORD, User: req.GetUser(), PasswordHash: hash}
	if req.GetAdd() {
		cmd.Action = pb.AuthCommand_ACTION_ADD_USER
	}
	return s.Do(ctx, auth.Command(cmd))
}
