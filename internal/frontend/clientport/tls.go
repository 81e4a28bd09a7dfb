package clientport

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/origin"
)

// HTTPS stands before the host:port of an address that has TLS.
const HTTPS = "https://"

// nameHeader carries an HTTP caller's name over Self. It counts nowhere else.
const nameHeader = "muster-certificate-name-bin"

// Secure makes a listener speak TLS, for any of a Port's Serve methods.
func Secure(listener net.Listener, server *certs.Server) net.Listener {
	// gRPC clients offer only h2. All others take the first, so HTTP/2 still means gRPC.
	return securedListener{server.Listen(listener, tellToUseTLS, "http/1.1", "h2"), server}
}

type securedListener struct {
	net.Listener
	server *certs.Server
}

// Address returns a listener's host:port, after HTTPS if it speaks TLS.
func Address(listener net.Listener) string {
	if _, secured := listener.(securedListener); secured {
		return HTTPS + listener.Addr().String()
	}
	return listener.Addr().String()
}

// ListenWithTLS is Listen for addresses that may begin with HTTPS. Those speak server's TLS.
func ListenWithTLS(ctx context.Context, who string, server *certs.Server, addresses ...string) ([]net.Listener, error) {
	listeners, err := Listen(ctx, who, addresses...)
	for i, listener := range listeners {
		if strings.HasPrefix(addresses[i], HTTPS) {
			listeners[i] = Secure(listener, server)
		}
	}
	return listeners, err
}

// CertificateName returns the common name of the caller's verified certificate,
// or "". It takes the context of a gRPC or HTTP handler.
func CertificateName(ctx context.Context) string {
	local, _ := ctx.Value(http.LocalAddrContextKey).(net.Addr)
	if caller, ok := peer.FromContext(ctx); ok {
		local = caller.LocalAddr
	}
	if local != nil && local.Network() == pipeNetwork {
		return strings.Join(metadata.ValueFromIncomingContext(ctx, nameHeader), "")
	}
	if caller := certs.CallerAt(local); caller != nil && caller.Certificate != nil {
		return caller.Certificate.Subject.CommonName
	}
	return ""
}

// withCaller replaces whatever name and origin an HTTP caller has put in its own headers.
func withCaller(ctx context.Context) context.Context {
	headers, _ := metadata.FromOutgoingContext(ctx)
	headers = metadata.Join(headers)
	headers.Set(nameHeader, CertificateName(ctx))
	if headers.Delete(connHeader); connOf(ctx) != nil {
		headers.Set(connHeader, connOf(ctx).id)
	}
	origin.Forward(ctx, headers)
	return metadata.NewOutgoingContext(ctx, headers)
}

func nameCall(
	ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker,
	opts ...grpc.CallOption,
) error {
	return invoke(withCaller(ctx), method, req, reply, conn, opts...)
}

func nameStream(
	ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer,
	opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	return open(withCaller(ctx), desc, conn, method, opts...)
}

// tellToUseTLS fails a plain caller's requests with an error that it shows and does not retry.
func tellToUseTLS(conn net.Conn) { answerUntilClosed(conn, greetingTimeout, answerUseTLS) }

func answerUseTLS(w http.ResponseWriter, r *http.Request) {
	if r.ProtoMajor == 1 {
		w.Header().Set("Connection", "close")
		http.Error(w, certs.UseTLS, http.StatusBadRequest)
		return
	}
	writeGRPCError(w, codes.FailedPrecondition, certs.UseTLS)
}

// tellNotToUseTLS is a matcher that matches nothing. Any answer in the clear
// lets a TLS client name the mistake, which a closed connection does not.
func tellNotToUseTLS(w io.Writer, r io.Reader) bool {
	first := make([]byte, 1)
	if _, err := io.ReadFull(r, first); err == nil && first[0] == certs.HandshakeByte {
		_, _ = io.WriteString(w, "HTTP/1.1 400 Bad Request\r\n\r\nthis port does not speak TLS\n")
	}
	return false
}
