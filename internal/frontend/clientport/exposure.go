package clientport

import (
	"net"

	"github.com/hashicorp/go-hclog"
)

// OffLoopback returns the addresses of the listeners that other hosts may reach.
func OffLoopback(listeners ...net.Listener) (addresses []string) {
	for _, listener := range listeners {
		if addr, ok := listener.Addr().(*net.TCPAddr); ok && !addr.IP.IsLoopback() {
			addresses = append(addresses, addr.String())
		}
	}
	return addresses
}

// WarnOfExposure logs each listener off loopback that lacks TLS, or lets anyone
// in. authEnabled says that callers have to log in.
func WarnOfExposure(logger hclog.Logger, authEnabled bool, listeners ...net.Listener) {
	const stakes = "anyone who can reach this port can read and write keys, and so run code on the hosts that use them"
	for _, listener := range listeners {
		secured, hasTLS := listener.(securedListener)
		switch address := listener.Addr(); {
		case OffLoopback(listener) == nil:
		case !hasTLS && !authEnabled:
			logger.Warn("INSECURE: no TLS and no access control: "+stakes+"; see docs/tls.md", "address", address)
		case !hasTLS:
			logger.Warn("INSECURE: no TLS: passwords, tokens and keys cross the network in the clear; see docs/tls.md",
				"address", address)
		case !authEnabled && !secured.server.VerifiesCallers():
			logger.Warn("INSECURE: no access control and no client certificates: "+stakes+"; see docs/tls.md",
				"address", address)
		}
	}
}
