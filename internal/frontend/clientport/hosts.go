package clientport

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/muster/muster/internal/security/certs"
)

// Hosts is the check against DNS rebinding. A web page can point its own domain
// at this port, and its browser then lets it read the answers. But its requests
// still have that domain for their Host, and no page can claim an IP address, a single
// label or a private suffix. gRPC needs no check, since browsers speak no HTTP/2 in the clear.
type Hosts struct {
	// Names are the domains that do stand for this server: bare, with a port, or
	// as URLs. "*" is every domain. This machine's own name is always one.
	Names []string
	// AccessControlled, if set, reports whether callers need a credential. A page has none, so
	// any Host may then pass. Any caller can have it called, so it must be cheap; see Remember.
	AccessControlled func() (bool, error)
	// Lends says that callers need no credential even then, so that only the metrics are opened.
	Lends bool
}

// privateSuffixes are those below which nobody can register a public name.
var privateSuffixes = []string{".localhost", ".internal", ".svc", ".svc.cluster.local"}

const (
	// askTimeout bounds a question that Remember asks, and answerTTL is how long the answer holds.
	askTimeout = 3 * time.Second
	answerTTL  = time.Second
)

// Remember returns a function that asks one question at a time, and at most one a second.
// While questions fail, the last answer stands, unless it was the zero value.
func Remember[T comparable](ask func(context.Context) (T, error)) func() (T, error) {
	var (
		mu         sync.Mutex
		asked      time.Time
		last, zero T
		failure    error
	)
	return func() (T, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(asked) >= answerTTL {
			ctx, cancel := context.WithTimeout(context.Background(), askTimeout)
			defer cancel()
			if answer, err := ask(ctx); err == nil {
				last, failure = answer, nil
			} else if last == zero {
				failure = err
			}
			asked = time.Now()
		}
		return last, failure
	}
}

// Guard refuses the plain HTTP requests that may come from a rebound page.
func (h Hosts) Guard(next http.Handler) http.Handler {
	machine, _ := os.Hostname() // without it, one name fewer is known
	return h.guard(next, bareHost(machine), net.DefaultResolver.LookupCNAME)
}

func (h Hosts) guard(
	next http.Handler, machine string, canonical func(context.Context, string) (string, error),
) http.Handler {
	known := map[string]bool{machine: true}
	for _, name := range h.Names {
		known[bareHost(name)] = true
	}
	if known["*"] {
		return next
	}
	// The resolver is asked only once a caller has used what could be the machine's full name.
	fullName := Remember(func(ctx context.Context) (string, error) { return canonical(ctx, machine) })
	isMachine := func(host string) bool {
		if !strings.HasPrefix(host, machine+".") {
			return false
		}
		name, _ := fullName() // without it, one name fewer is known
		return host == bareHost(name)
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
		host := bareHost(r.Host)
		// Under TLS the browser itself refuses a certificate that is not for the page's domain.
		allowed := known[host] || !isPublic(host) || certs.CallerAt(local) != nil ||
			slices.Contains(healthPaths, r.URL.Path) || isMachine(host)
		if !allowed && h.AccessControlled != nil && (!h.Lends || r.URL.Path == metricsPath) {
			var err error
			if allowed, err = h.AccessControlled(); err != nil {
				writeError(w, http.StatusServiceUnavailable, codes.Unavailable, fmt.Sprintf(
					"muster: the Host %q is not in --host-whitelist, "+
						"and it is unknown whether access control is on: %v", host, err))
				return
			}
		}
		if !allowed {
			writeError(w, http.StatusMisdirectedRequest, codes.PermissionDenied, fmt.Sprintf(
				"muster: the Host %q is not a name of this server, so the request may come from a web page "+
					"by DNS rebinding; "+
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

// isPublic reports whether a page on the web could have this host.
func isPublic(host string) bool {
	_, notIP := netip.ParseAddr(host)
	return notIP != nil && strings.Contains(host, ".") &&
		!slices.ContainsFunc(privateSuffixes, func(suffix string) bool { return strings.HasSuffix(host, suffix) })
}
