package etcd

import (
	"cmp"
	"context"
	"encoding/base64"

	"go.etcd.io/etcd/api/v3/authpb"
	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

// authService's handlers build their response even after an error: protobuf getters accept nil, and gRPC discards the
// response.
type authService struct {
	etcdpb.UnimplementedAuthServer
	*frontend
}

var permissionKinds = map[authpb.Permission_Type]pb.Permission_Kind{
	authpb.Permission_READ: pb.Permission_KIND_READ, authpb.Permission_WRITE: pb.Permission_KIND_WRITE,
	authpb.Permission_READWRITE: pb.Permission_KIND_READWRITE,
}

func (s *authService) ask(ctx context.Context, req *pb.Request) (*etcdpb.ResponseHeader, *pb.AuthResult, error) {
	resp, err := s.call(ctx, req)
	return s.header(resp.GetRevision()), resp.GetAuth(), err
}

func (s *authService) change(ctx context.Context, cmd *pb.AuthCommand) (*etcdpb.ResponseHeader, error) {
	header, _, err := s.ask(ctx, auth.Command(cmd))
	return header, err
}

// require checks a permission, for a method that sends no request that the state machine would check.
func (f *frontend) require(ctx context.Context, need *pb.Permission) error {
	req := auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_Check{Check: need}})
	req.Serializable = true
	_, err := f.do(ctx, req)
	return err
}

func (s *authService) Authenticate(ctx context.Context,
	r *etcdpb.AuthenticateRequest) (*etcdpb.AuthenticateResponse, error) {
	header, result, err := s.ask(ctx, auth.Login(r.GetName(), r.GetPassword()))
	return &etcdpb.AuthenticateResponse{Header: header, Token: result.GetToken()}, err
}

func (s *authService) AuthStatus(ctx context.Context, _ *etcdpb.AuthStatusRequest) (*etcdpb.AuthStatusResponse, error) {
	header, result, err := s.ask(ctx, auth.Query(&pb.AuthQuery{}))
	return &etcdpb.AuthStatusResponse{
		Header: header, Enabled: result.GetEnabled(), AuthRevision: result.GetRevision(),
	}, err
}

func (s *authService) AuthEnable(ctx context.Context, _ *etcdpb.AuthEnableRequest) (*etcdpb.AuthEnableResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_ENABLE})
	return &etcdpb.AuthEnableResponse{Header: header}, err
}

func (s *authService) AuthDisable(ctx context.Context,
	_ *etcdpb.AuthDisableRequest) (*etcdpb.AuthDisableResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_DISABLE})
	return &etcdpb.AuthDisableResponse{Header: header}, err
}

// hash returns the hash of a password. Like etcd, it also accepts a ready bcrypt hash in base64.
func (s *authService) hash(ctx context.Context, password, hashed string) ([]byte, error) {
	if password == "" && hashed != "" {
		hash, _ := base64.StdEncoding.DecodeString(hashed) // invalid base64 fails IsHash
		if !auth.IsHash(hash) {
			return nil, status.Error(codes.InvalidArgument,
				"muster: the hashed password is not a bcrypt hash in base64")
		}
		return hash, nil
	}
	hash, err := auth.HashFor(ctx, s.backend, password)
	return hash, toStatus(err)
}

func (s *authService) UserAdd(ctx context.Context,
	r *etcdpb.AuthUserAddRequest) (_ *etcdpb.AuthUserAddResponse, err error) {
	cmd := &pb.AuthCommand{Action: pb.AuthCommand_ACTION_ADD_USER, User: r.GetName()}
	if !r.GetOptions().GetNoPassword() {
		if cmd.PasswordHash, err = s.hash(ctx, r.GetPassword(), r.GetHashedPassword()); err != nil {
			return nil, err
		}
	}
	header, err := s.change(ctx, cmd)
	return &etcdpb.AuthUserAddResponse{Header: header}, err
}

func (s *authService) UserChangePassword(ctx context.Context,
	r *etcdpb.AuthUserChangePasswordRequest) (*etcdpb.AuthUserChangePasswordResponse, error) {
	hash, err := s.hash(ctx, r.GetPassword(), r.GetHashedPassword())
	if err != nil {
		return nil, err
	}
	header, err := s.change(ctx, &pb.AuthCommand{
		Action: pb.AuthCommand_ACTION_SET_PASSWORD, User: r.GetName(), PasswordHash: hash,
	})
	return &etcdpb.AuthUserChangePasswordResponse{Header: header}, err
}

func (s *authService) UserDelete(ctx context.Context,
	r *etcdpb.AuthUserDeleteRequest) (*etcdpb.AuthUserDeleteResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_DELETE_USER, User: r.GetName()})
	return &etcdpb.AuthUserDeleteResponse{Header: header}, err
}

func (s *authService) UserGet(ctx context.Context, r *etcdpb.AuthUserGetRequest) (*etcdpb.AuthUserGetResponse, error) {
	header, result, err := s.ask(ctx, auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_User{User: r.GetName()}}))
	if err != nil {
		return nil, err
	}
	return &etcdpb.AuthUserGetResponse{Header: header, Roles: result.GetUsers()[0].GetRoles()}, nil
}

func (s *authService) UserList(ctx context.Context,
	_ *etcdpb.AuthUserListRequest) (*etcdpb.AuthUserListResponse, error) {
	header, result, err := s.ask(ctx, auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_ListUsers{ListUsers: true}}))
	names := lists.Map(result.GetUsers(), (*pb.User).GetName)
	return &etcdpb.AuthUserListResponse{Header: header, Users: names}, err
}

func (s *authService) UserGrantRole(ctx context.Context,
	r *etcdpb.AuthUserGrantRoleRequest) (*etcdpb.AuthUserGrantRoleResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{
		Action: pb.AuthCommand_ACTION_GRANT_ROLE, User: r.GetUser(), Role: r.GetRole(),
	})
	return &etcdpb.AuthUserGrantRoleResponse{Header: header}, err
}

func (s *authService) UserRevokeRole(ctx context.Context,
	r *etcdpb.AuthUserRevokeRoleRequest) (*etcdpb.AuthUserRevokeRoleResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{
		Action: pb.AuthCommand_ACTION_REVOKE_ROLE, User: r.GetName(), Role: r.GetRole(),
	})
	return &etcdpb.AuthUserRevokeRoleResponse{Header: header}, err
}

func (s *authService) RoleAdd(ctx context.Context, r *etcdpb.AuthRoleAddRequest) (*etcdpb.AuthRoleAddResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_ADD_ROLE, Role: r.GetName()})
	return &etcdpb.AuthRoleAddResponse{Header: header}, err
}

func (s *authService) RoleDelete(ctx context.Context,
	r *etcdpb.AuthRoleDeleteRequest) (*etcdpb.AuthRoleDeleteResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_DELETE_ROLE, Role: r.GetRole()})
	return &etcdpb.AuthRoleDeleteResponse{Header: header}, err
}

// RoleGet omits the permissions for jobs and nodes, which etcd's API cannot express.
func (s *authService) RoleGet(ctx context.Context, r *etcdpb.AuthRoleGetRequest) (*etcdpb.AuthRoleGetResponse, error) {
	header, result, err := s.ask(ctx, auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_Role{Role: r.GetRole()}}))
	if err != nil {
		return nil, err
	}
	role := &etcdpb.AuthRoleGetResponse{Header: header}
	if r.GetRole() == "root" {
		role.Perm = []*authpb.Permission{{PermType: authpb.Permission_READWRITE, RangeEnd: []byte(keyrange.ToEnd)}}
		return role, nil
	}
	for _, p := range result.GetRoles()[0].GetPermissions() {
		for etcdType, kind := range permissionKinds {
			if kind == p.GetKind() {
				role.Perm = append(role.Perm, &authpb.Permission{
					PermType: etcdType, Key: p.GetKey(), RangeEnd: p.GetEnd(),
				})
			}
		}
	}
	return role, nil
}

func (s *authService) RoleList(ctx context.Context,
	_ *etcdpb.AuthRoleListRequest) (*etcdpb.AuthRoleListResponse, error) {
	header, result, err := s.ask(ctx, auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_ListRoles{ListRoles: true}}))
	names := lists.Map(result.GetRoles(), (*pb.Role).GetName)
	return &etcdpb.AuthRoleListResponse{Header: header, Roles: names}, err
}

func (s *authService) RoleGrantPermission(ctx context.Context,
	r *etcdpb.AuthRoleGrantPermissionRequest) (*etcdpb.AuthRoleGrantPermissionResponse, error) {
	perm := r.GetPerm()
	if perm == nil {
		return nil, cmp.Or(s.require(ctx, auth.Root), rpctypes.ErrGRPCPermissionNotGiven)
	}
	header, err := s.change(ctx, &pb.AuthCommand{
		Action: pb.AuthCommand_ACTION_GRANT_PERMISSION, Role: r.GetName(),
		Permission: &pb.Permission{
			Kind: permissionKinds[perm.GetPermType()], Key: perm.GetKey(), End: perm.GetRangeEnd(),
		},
	})
	return &etcdpb.AuthRoleGrantPermissionResponse{Header: header}, err
}

func (s *authService) RoleRevokePermission(ctx context.Context,
	r *etcdpb.AuthRoleRevokePermissionRequest) (*etcdpb.AuthRoleRevokePermissionResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{
		Action: pb.AuthCommand_ACTION_REVOKE_PERMISSION, Role: r.GetRole(),
		Permission: &pb.Permission{Kind: pb.Permission_KIND_READWRITE, Key: r.GetKey(), End: r.GetRangeEnd()},
	})
	return &etcdpb.AuthRoleRevokePermissionResponse{Header: header}, err
}
