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

	"github.com/muster/muster/internal/certs"
	"github.com/muster/muster/internal/plumbing/oneconn"
	"github.com/muster/muster/internal/plumbing/origin"
)

// CheckUser is origin's CheckUser for the caller of a gRPC or HTTP handler.
func CheckUser(ctx context.Context) error {
	a := accountOf(ctx)
	if a != nil && a.userChecked.Load() {
		return nil
	}
	err := origin.Of(ctx).CheckUser()
	if a != nil && err == nil {
		a.userChecked.Store(true)
	}
	return err
}

// mostOtherUsers bounds the connections that are kept to be told why they are refused.
const mostOtherUsers = 32

// ownerOnlyListener lets in only this process's user and root.
type ownerOnlyListener struct {
	net.Listener
	logger   hclog.Logger
	refusals *certs.RefusalLog
	refusing atomic.Int64
}

func (l *ownerOnlyListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if err = origin.OfConn(conn).CheckUser(); err == nil {
			return conn, nil
		}
		l.refusals.Note(conn.RemoteAddr(), err)
		l.refuse(conn, "muster: this cluster serves only the user who started it, and "+err.Error())
	}
}

func (l *ownerOnlyListener) refuse(conn net.Conn, message string) {
	kept := counted(conn, &l.refusing, mostOtherUsers)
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
	}), l.logger)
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
