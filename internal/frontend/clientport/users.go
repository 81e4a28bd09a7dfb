package clientport

import (
	"context"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc/codes"

	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/oneconn"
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

// mostOtherUsers bounds the connections that are kept to be told why they are refused.
const mostOtherUsers = 32

// otherUsers tells those whom an owner's port refuses why.
type otherUsers struct {
	logger   hclog.Logger
	refusals *certs.RefusalLog
	refusing atomic.Int64
}

func (o *otherUsers) refuse(conn net.Conn, cause error) {
	o.refusals.Note(conn.RemoteAddr(), cause)
	message := "muster: this cluster serves only the user who started it, and " + cause.Error()
	kept := counted(conn, &o.refusing, mostOtherUsers)
	if kept == nil {
		_ = conn.Close()
		return
	}
	time.AfterFunc(refusalTimeout, func() { _ = kept.Close() })
	refuser := newRefuser(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "close")
		if isGRPC(r) {
			writeGRPCError(w, codes.PermissionDenied, message)
		} else {
			writeError(w, http.StatusForbidden, codes.PermissionDenied, message)
		}
	}), o.logger)
	_ = refuser.Serve(oneconn.Listener(kept)) // it returns at once, and serves in the background
}

// newRefuser returns a server that can answer both gRPC and HTTP.
func newRefuser(handler http.Handler, logger hclog.Logger) *http.Server {
	server := newHTTPServer(handler, logger)
	server.Protocols = new(http.Protocols)
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true) // TLS, if any, lies below
	return server
}

func isGRPC(r *http.Request) bool {
	return strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc")
}

func writeGRPCError(w http.ResponseWriter, code codes.Code, message string) {
	w.Header().Set("Content-Type", "application/grpc")
	w.Header().Set("Grpc-Status", strconv.Itoa(int(code)))
	w.Header().Set("Grpc-Message", message)
}
