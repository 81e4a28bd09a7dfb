// Package auth is the part of access control that lies outside the state machine: reading credentials off a call,
// hashing passwords and making tokens. The rules themselves are in fsm.
package auth

import (
	"context"
	"strings"

	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/internal/api/backend"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Header is the gRPC metadata key that carries a token, as in etcd. "authorization" is accepted too.
const Header = "token"

// Nobody is the credential of an anonymous caller. With an empty credential, a request would fall back on the
// certificate or login of whoever forwards it; with Nobody it does not.
const Nobody = "-"

// Credential returns the token of an incoming gRPC call, or "".
func Credential(ctx context.Context) string {
	for _, name := range [...]string{Header, "authorization"} {
		if values := metadata.ValueFromIncomingContext(ctx, name); len(values) > 0 {
			// A protobuf string must be valid UTF-8.
			return strings.ToValidUTF8(strings.TrimPrefix(values[0], "Bearer "), "?")
		}
	}
	return ""
}

type memberKey struct{}

// AsMember marks a context as a member's own internal call, which is always authorized. The mark is not sent over the
// network.
func AsMember(ctx context.Context) context.Context { return context.WithValue(ctx, memberKey{}, true) }

// Permissions to pass to Check. They must not be modified.
var (
	Root    = &pb.Permission{Kind: pb.Permission_KIND_ROOT}
	Agent   = &pb.Permission{Kind: pb.Permission_KIND_AGENT}
	Nodes   = &pb.Permission{Kind: pb.Permission_KIND_NODES}
	AnyJobs = Jobs("")
)

func Jobs(team string) *pb.Permission {
	return &pb.Permission{Kind: pb.Permission_KIND_JOBS, Team: team}
}

// Check returns nil if the caller of an incoming gRPC call has a permission. It authorizes work that is not itself a
// Request. It needs a quorum.
func Check(ctx context.Context, b backend.Backend, need *pb.Permission) error {
	req := Query(&pb.AuthQuery{Query: &pb.AuthQuery_Check{Check: need}})
	req.Confined = Confined(ctx)
	_, err := Do(ctx, b, req)
	return err
}

// Enabled asks the cluster whether access control is on. It needs a quorum.
func Enabled(ctx context.Context, b backend.Backend) (bool, error) {
	req := Query(&pb.AuthQuery{Query: &pb.AuthQuery_Self{Self: true}})
	req.Credential = Nobody
	resp, err := b.Do(ctx, req)
	if backend.HasCode(err, pb.Code_CODE_UNAUTHENTICATED) {
		return true, nil
	}
	return resp.GetAuth().GetEnabled(), err
}

// Do runs a request as the caller of an incoming gRPC call, unless the request has its own credential. It may modify
// the request.
func Do(ctx context.Context, b backend.Backend, req *pb.Request) (*pb.Response, error) {
	if req.GetCredential() == "" {
		req.Credential = Credential(ctx)
	}
	if req.GetJobQuery() != nil && Confined(ctx) { // the query is part of a file transfer
		req.Confined = true
	}
	return b.Do(ctx, req)
}

// ConfinedHeader is Request.Confined for a gRPC call that has no Request.
const ConfinedHeader = "muster-confined"

// Confined reports whether an incoming gRPC call has ConfinedHeader.
func Confined(ctx context.Context) bool {
	return len(metadata.ValueFromIncomingContext(ctx, ConfinedHeader)) > 0
}

func Query(q *pb.AuthQuery) *pb.Request {
	return &pb.Request{Body: &pb.Request_AuthQuery{AuthQuery: q}}
}

func Command(cmd *pb.AuthCommand) *pb.Request {
	return &pb.Request{Body: &pb.Request_AuthCommand{AuthCommand: cmd}}
}

// Login returns a request that exchanges a password for a token.
func Login(user, password string) *pb.Request {
	return &pb.Request{Credential: Nobody, Body: &pb.Request_Login{Login: &pb.Login{User: user, Password: password}}}
}
