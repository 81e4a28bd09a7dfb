package clientport

import (
	"context"
	"net"
	"net/http"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc/codes"

	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/origin"
	pb "github.com/muster/muster/proto/muster/v1"
)

// CheckJobs refuses this machine's other users a request that could run code, while access
// control is off. server is what the refusal calls this process.
func CheckJobs(
	ctx context.Context, req *pb.Request, server string, accessControlled func(context.Context) (bool, error),
) *pb.Error {
	if !auth.CanRunCode(req) {
		return nil
	}
	otherUser := checkUser(ctx)
	if otherUser == nil {
		return nil
	}
	if controlled, err := accessControlled(ctx); err != nil {
		return pb.Errorf(pb.Code_CODE_NO_QUORUM, "%v, and it is unknown whether access control is on: %v", otherUser,
			err)
	} else if controlled {
		return nil
	}
	return pb.Errorf(pb.Code_CODE_PERMISSION_DENIED,
		"this call could run code on the nodes, access control is off, and %v; "+
			"have the member's user or root turn it on with 'muster auth enable', "+
			"or start the %s with --unsafe-open-jobs", otherUser, server)
}

// checkUser is origin's CheckUser for the caller of a gRPC or HTTP handler.
func checkUser(ctx context.Context) error {
	c := connOf(ctx)
	if c != nil && c.userChecked.Load() {
		return nil
	}
	err := origin.Of(ctx).CheckUser()
	if c != nil && err == nil {
		c.userChecked.Store(true)
	}
	return err
}

// refuseOtherUsers tells those whom an owner's port refuses why.
func refuseOtherUsers(logger hclog.Logger) func(net.Conn, error) {
	log, others := certs.NewRefusalLog(logger), &refuser{most: 32}
	return func(conn net.Conn, cause error) {
		log.Note(conn.RemoteAddr(), cause)
		others.turnAway(conn, func(w http.ResponseWriter, r *http.Request) {
			writeRefusal(w, r, http.StatusForbidden, codes.PermissionDenied,
				"muster: this cluster serves only the user who started it, and "+cause.Error())
		})
	}
}
