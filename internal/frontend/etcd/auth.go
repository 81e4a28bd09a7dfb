package etcd

import (
	"cmp"
	"context"
	"encoding/base64"

	"go.etcd.io/etcd/api/v3/authpb"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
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
	etcdserverpb.UnimplementedAuthServer
	*frontend
}

var permissionKinds = map[authpb.Permission_Type]pb.Permission_Kind{
	authpb.Permission_READ: pb.Permission_KIND_READ, authpb.Permission_WRITE: pb.Permission_KIND_WRITE,
	authpb.Permission_READWRITE: pb.Permission_KIND_READWRITE,
}

func (s *authService) ask(ctx context.Context, req *pb.Request) (*etcdserverpb.ResponseHeader, *pb.AuthResult, error) {
	resp, err := s.call(ctx, req)
	return s.header(resp.GetRevision()), resp.GetAuth(), err
}

func (s *authService) change(ctx context.Context, cmd *pb.AuthCommand) (*etcdserverpb.ResponseHeader, error) {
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
	r *etcdserverpb.AuthenticateRequest) (*etcdserverpb.AuthenticateResponse, error) {
	header, result, err := s.ask(ctx, auth.Login(r.GetName(), r.GetPassword()))
	return &etcdserverpb.AuthenticateResponse{Header: header, Token: result.GetToken()}, err
}

func (s *authService) AuthStatus(ctx context.Context,
	_ *etcdserverpb.AuthStatusRequest) (*etcdserverpb.AuthStatusResponse, error) {
	header, result, err := s.ask(ctx, auth.Query(&pb.AuthQuery{}))
	return &etcdserverpb.AuthStatusResponse{
		Header: header, Enabled: result.GetEnabled(), AuthRevision: result.GetRevision(),
	}, err
}

func (s *authService) AuthEnable(ctx context.Context,
	_ *etcdserverpb.AuthEnableRequest) (*etcdserverpb.AuthEnableResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_ENABLE})
	return &etcdserverpb.AuthEnableResponse{Header: header}, err
}

func (s *authService) AuthDisable(ctx context.Context,
	_ *etcdserverpb.AuthDisableRequest) (*etcdserverpb.AuthDisableResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_DISABLE})
	return &etcdserverpb.AuthDisableResponse{Header: header}, err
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
	r *etcdserverpb.AuthUserAddRequest) (_ *etcdserverpb.AuthUserAddResponse, err error) {
	cmd := &pb.AuthCommand{Action: pb.AuthCommand_ACTION_ADD_USER, User: r.GetName()}
	if !r.GetOptions().GetNoPassword() {
		if cmd.PasswordHash, err = s.hash(ctx, r.GetPassword(), r.GetHashedPassword()); err != nil {
			return nil, err
		}
	}
	header, err := s.change(ctx, cmd)
	return &etcdserverpb.AuthUserAddResponse{Header: header}, err
}

func (s *authService) UserChangePassword(ctx context.Context,
	r *etcdserverpb.AuthUserChangePasswordRequest) (*etcdserverpb.AuthUserChangePasswordResponse, error) {
	hash, err := s.hash(ctx, r.GetPassword(), r.GetHashedPassword())
	if err != nil {
		return nil, err
	}
	header, err := s.change(ctx, &pb.AuthCommand{
		Action: pb.AuthCommand_ACTION_SET_PASSWORD, User: r.GetName(), PasswordHash: hash,
	})
	return &etcdserverpb.AuthUserChangePasswordResponse{Header: header}, err
}

func (s *authService) UserDelete(ctx context.Context,
	r *etcdserverpb.AuthUserDeleteRequest) (*etcdserverpb.AuthUserDeleteResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_DELETE_USER, User: r.GetName()})
	return &etcdserverpb.AuthUserDeleteResponse{Header: header}, err
}

func (s *authService) UserGet(ctx context.Context,
	r *etcdserverpb.AuthUserGetRequest) (*etcdserverpb.AuthUserGetResponse, error) {
	header, result, err := s.ask(ctx, auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_User{User: r.GetName()}}))
	if err != nil {
		return nil, err
	}
	return &etcdserverpb.AuthUserGetResponse{Header: header, Roles: result.GetUsers()[0].GetRoles()}, nil
}

func (s *authService) UserList(ctx context.Context,
	_ *etcdserverpb.AuthUserListRequest) (*etcdserverpb.AuthUserListResponse, error) {
	header, result, err := s.ask(ctx, auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_ListUsers{ListUsers: true}}))
	names := lists.Map(result.GetUsers(), (*pb.User).GetName)
	return &etcdserverpb.AuthUserListResponse{Header: header, Users: names}, err
}

func (s *authService) UserGrantRole(ctx context.Context,
	r *etcdserverpb.AuthUserGrantRoleRequest) (*etcdserverpb.AuthUserGrantRoleResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{
		Action: pb.AuthCommand_ACTION_GRANT_ROLE, User: r.GetUser(), Role: r.GetRole(),
	})
	return &etcdserverpb.AuthUserGrantRoleResponse{Header: header}, err
}

func (s *authService) UserRevokeRole(ctx context.Context,
	r *etcdserverpb.AuthUserRevokeRoleRequest) (*etcdserverpb.AuthUserRevokeRoleResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{
		Action: pb.AuthCommand_ACTION_REVOKE_ROLE, User: r.GetName(), Role: r.GetRole(),
	})
	return &etcdserverpb.AuthUserRevokeRoleResponse{Header: header}, err
}

func (s *authService) RoleAdd(ctx context.Context,
	r *etcdserverpb.AuthRoleAddRequest) (*etcdserverpb.AuthRoleAddResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_ADD_ROLE, Role: r.GetName()})
	return &etcdserverpb.AuthRoleAddResponse{Header: header}, err
}

func (s *authService) RoleDelete(ctx context.Context,
	r *etcdserverpb.AuthRoleDeleteRequest) (*etcdserverpb.AuthRoleDeleteResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_DELETE_ROLE, Role: r.GetRole()})
	return &etcdserverpb.AuthRoleDeleteResponse{Header: header}, err
}

// RoleGet omits the permissions for jobs and nodes, which etcd's API cannot express.
func (s *authService) RoleGet(ctx context.Context,
	r *etcdserverpb.AuthRoleGetRequest) (*etcdserverpb.AuthRoleGetResponse, error) {
	header, result, err := s.ask(ctx, auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_Role{Role: r.GetRole()}}))
	if err != nil {
		return nil, err
	}
	role := &etcdserverpb.AuthRoleGetResponse{Header: header}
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
	_ *etcdserverpb.AuthRoleListRequest) (*etcdserverpb.AuthRoleListResponse, error) {
	header, result, err := s.ask(ctx, auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_ListRoles{ListRoles: true}}))
	names := lists.Map(result.GetRoles(), (*pb.Role).GetName)
	return &etcdserverpb.AuthRoleListResponse{Header: header, Roles: names}, err
}

func (s *authService) RoleGrantPermission(ctx context.Context,
	r *etcdserverpb.AuthRoleGrantPermissionRequest) (*etcdserverpb.AuthRoleGrantPermissionResponse, error) {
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
	return &etcdserverpb.AuthRoleGrantPermissionResponse{Header: header}, err
}

func (s *authService) RoleRevokePermission(ctx context.Context,
	r *etcdserverpb.AuthRoleRevokePermissionRequest) (*etcdserverpb.AuthRoleRevokePermissionResponse, error) {
	header, err := s.change(ctx, &pb.AuthCommand{
		Action: pb.AuthCommand_ACTION_REVOKE_PERMISSION, Role: r.GetRole(),
		Permission: &pb.Permission{Kind: pb.Permission_KIND_READWRITE, Key: r.GetKey(), End: r.GetRangeEnd()},
	})
	return &etcdserverpb.AuthRoleRevokePermissionResponse{Header: header}, err
}
