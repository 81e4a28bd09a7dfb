package clientport

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/muster/muster/internal/certs"
)

// Hosts is the check against DNS rebinding. A web page can point its own domain
// at this port, and its browser then lets it read the answers. But its requests
// still have that domain for their Host, and no page can claim an IP address or
// a single label. gRPC needs no check, since browsers speak no HTTP/2 in the clear.
type Hosts struct {
	// Names are the domains that do stand for this server: bare, with a port, or
	// as URLs. "*" is every domain. This machine's own name is always one.
	Names []string
	// AccessControlled, if set, reports whether callers need a credential. A page
	// has none, so any Host may then reach whatever asks for one.
	AccessControlled func(context.Context) (bool, error)
}

// Guard refuses the plain HTTP requests that may come from a rebound page.
func (h Hosts) Guard(next http.Handler) http.Handler {
	machine, _ := os.Hostname() // without it, one name fewer is known
	known := map[string]bool{bareHost(machine): true}
	for _, name := range h.Names {
		known[bareHost(name)] = true
	}
	if known["*"] {
		return next
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
		host := bareHost(r.Host)
		// Under TLS the browser itself refuses a certificate that is not for the page's domain.
		allowed := known[host] || !isDomain(host) || certs.CallerAt(local) != nil
		if !allowed && h.AccessControlled != nil && r.URL.Path != metricsPath {
			var err error
			if allowed, err = h.AccessControlled(r.Context()); err != nil {
				writeError(w, http.StatusServiceUnavailable, codes.Unavailable, fmt.Sprintf(
					"muster: the Host %q is not in --host-whitelist, and it is unknown whether access control is on: %v", host, err))
				return
			}
		}
		if !allowed {
			writeError(w, http.StatusMisdirectedRequest, codes.PermissionDenied, fmt.Sprintf(
				"muster: the Host %q is not a name of this server, so the request may come from a web page by DNS rebinding; "+
					"use an IP address, or add the name to --host-whitelist", host))
			return
		}
		next.ServeHTTP(w, r)
	})
}

// bareHost returns the host of a URL, a host:port or a name, in one spelling.
func bareHost(address string) string {
	if _, rest, isURL := strings.Cut(address, "://"); isURL {
		address = strings.TrimSuffix(rest, "/")
	}
	if _, err := netip.ParseAddr(address); err != nil { // the end of an IPv6 address is no port
		address = (&url.URL{Host: address}).Hostname()
	}
	return strings.ToLower(strings.TrimSuffix(address, "."))
}

func isDomain(host string) bool {
	_, notIP := netip.ParseAddr(host)
	return notIP != nil && strings.Contains(host, ".")
}
