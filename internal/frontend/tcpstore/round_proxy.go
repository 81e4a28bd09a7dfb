package tcpstore

import (
	"context"
	"net"
	"net/netip"

	"github.com/hashicorp/go-hclog"

	"github.com/muster/muster/internal/api/backend"
)

// RoundProxy is this package as a launcher uses it, to serve the store of each round. Logger may be nil.
type RoundProxy struct{ Logger hclog.Logger }

// Serve starts a Server, and returns its Shutdown.
func (p RoundProxy) Serve(l net.Listener, store backend.Backend, host string, gate Gate) func(context.Context) error {
	return Serve(l, Config{Store: store, Logger: p.Logger, Waiter: host, Gate: gate}).Shutdown
}

// Introduce calls the function of that name.
func (RoundProxy) Introduce(ctx context.Context, address, token string) (netip.Addr, error) {
	return Introduce(ctx, address, token)
}
