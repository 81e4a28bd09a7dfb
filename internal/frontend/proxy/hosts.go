package proxy

import (
	"context"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/security/auth"
)

// hosts returns the host names by which plain HTTP may reach the proxy.
func (cfg Config) hosts() clientport.Hosts {
	return clientport.Hosts{
		Names: append([]string{cfg.RPCAddr, cfg.MetricsAddr}, cfg.HostWhitelist...), Lends: cfg.LendIdentity,
		AccessControlled: clientport.Remember(func(ctx context.Context) (bool, error) {
			return auth.Enabled(ctx, cfg.Store)
		}),
	}
}
