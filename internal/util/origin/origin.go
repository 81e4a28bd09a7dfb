// Package origin finds the source of a connection or call: its address and, if that is on this machine, its OS user.
package origin

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"strings"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
)

// Ends are the addresses of an accepted TCP connection. They are zero for a call from within the process.
type Ends struct{ Local, Remote netip.AddrPort }

func OfConn(conn net.Conn) Ends {
	return parse(conn.LocalAddr().String(), conn.RemoteAddr().String())
}

func parse(local, remote string) Ends {
	plain := func(text string) netip.AddrPort {
		address, _ := netip.ParseAddrPort(text) // an in-memory connection gets the zero address
		return netip.AddrPortFrom(address.Addr().Unmap().WithZone(""), address.Port())
	}
	return Ends{plain(local), plain(remote)}
}

type httpKey struct{}

// Handler is HTTP middleware that records the connection's ends for Of.
func Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if local, ok := r.Context().Value(http.LocalAddrContextKey).(net.Addr); ok {
			r = r.WithContext(context.WithValue(r.Context(), httpKey{}, parse(local.String(), r.RemoteAddr)))
		}
		next.ServeHTTP(w, r)
	})
}

// header carries an HTTP caller's ends across an in-memory gRPC connection. It is ignored on real sockets.
const header = "muster-origin"

// Of returns the caller's ends from the context of a gRPC handler, or of an HTTP handler wrapped by Handler.
func Of(ctx context.Context) Ends {
	caller, isGRPC := peer.FromContext(ctx)
	if !isGRPC {
		ends, _ := ctx.Value(httpKey{}).(Ends)
		return ends
	}
	if caller.Addr.Network() == "tcp" {
		return parse(caller.LocalAddr.String(), caller.Addr.String())
	}
	local, remote, _ := strings.Cut(strings.Join(metadata.ValueFromIncomingContext(ctx, header), ""), " ")
	return parse(local, remote)
}

// Forward copies the origin of ctx into the headers of an in-process gRPC call, overwriting any value that an HTTP
// caller supplied.
func Forward(ctx context.Context, headers metadata.MD) {
	ends := Of(ctx)
	headers.Set(header, ends.Local.String()+" "+ends.Remote.String())
}
