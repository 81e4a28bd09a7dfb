// Package origin tells where a connection or a call comes from: from which
// address and, if that is on this machine, from which user.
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

// Ends are those of an accepted TCP connection. They are zero for a call from within the process.
type Ends struct{ Local, Remote netip.AddrPort }

// OfConn returns the ends of an accepted connection.
func OfConn(conn net.Conn) Ends {
	return parse(conn.LocalAddr().String(), conn.RemoteAddr().String())
}

func parse(local, remote string) Ends {
	plain := func(text string) netip.AddrPort {
		address, _ := netip.ParseAddrPort(text) // what is no socket has none
		return netip.AddrPortFrom(address.Addr().Unmap().WithZone(""), address.Port())
	}
	return Ends{plain(local), plain(remote)}
}

type httpKey struct{}

// Handler lets Of work in next.
func Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if local, ok := r.Context().Value(http.LocalAddrContextKey).(net.Addr); ok {
			r = r.WithContext(context.WithValue(r.Context(), httpKey{}, parse(local.String(), r.RemoteAddr)))
		}
		next.ServeHTTP(w, r)
	})
}

// header carries an HTTP caller's ends over a pipe in memory. It counts on no socket.
const header = "muster-origin"

// Of takes the context of a gRPC handler, or of an HTTP handler below Handler.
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

// Forward puts the origin of ctx in the headers of a gRPC call within the process,
// in place of any that an HTTP caller has claimed for itself.
func Forward(ctx context.Context, headers metadata.MD) {
	ends := Of(ctx)
	headers.Set(header, ends.Local.String()+" "+ends.Remote.String())
}
