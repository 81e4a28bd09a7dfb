package clientport

import (
	"encoding/json"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc/codes"

	"github.com/muster/muster/internal/util/oneconn"
)

// refuser keeps a few connections just long enough to tell their callers why they are refused, and closes the rest.
type refuser struct {
	most int64
	kept atomic.Int64
}

func (r *refuser) turnAway(conn net.Conn, answer http.HandlerFunc) {
	const timeout = 3 * time.Second
	if kept := counted(conn, &r.kept, r.most); kept != nil {
		go answerUntilClosed(kept, timeout, answer)
	} else {
		_ = conn.Close()
	}
}

// answerUntilClosed serves both gRPC and HTTP on one connection, for timeout at most.
func answerUntilClosed(conn net.Conn, timeout time.Duration, answer http.HandlerFunc) {
	defer time.AfterFunc(timeout, func() { _ = conn.Close() }).Stop()
	closed := make(chan struct{})
	server := newHTTPServer(answer, hclog.NewNullLogger())
	server.Protocols = new(http.Protocols)
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true) // TLS, if any, lies below
	server.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateClosed {
			close(closed)
		}
	}
	_ = server.Serve(oneconn.Listener(conn)) // it returns once it has accepted
	<-closed
}

// writeRefusal answers in the caller's protocol, and ends the connection.
func writeRefusal(w http.ResponseWriter, r *http.Request, status int, code codes.Code, message string) {
	w.Header().Set("Connection", "close")
	if strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc") {
		writeGRPCError(w, code, message)
	} else {
		writeError(w, status, code, message)
	}
}

// writeError has the form of the JSON gateway's errors.
func writeError(w http.ResponseWriter, status int, code codes.Code, message string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	// It fails only if the caller has gone.
	_ = json.NewEncoder(w).Encode(map[string]any{"code": int(code), "message": message})
}

func writeGRPCError(w http.ResponseWriter, code codes.Code, message string) {
	w.Header().Set("Content-Type", "application/grpc")
	w.Header().Set("Grpc-Status", strconv.Itoa(int(code)))
	w.Header().Set("Grpc-Message", message)
}
