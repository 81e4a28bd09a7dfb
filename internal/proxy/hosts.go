package proxy

import (
	"context"

	"github.com/muster/muster/internal/auth"
	"github.com/muster/muster/internal/clientport"
)

// hosts says by which names plain HTTP may reach the proxy.
func (cfg Config) hosts() clientport.Hosts {
	hosts := clientport.Hosts{Names: append([]string{cfg.RPCAddr, cfg.MetricsAddr}, cfg.HostWhitelist...)}
	if !cfg.LendIdentity { // or a web page would be lent it too
		hosts.AccessControlled = func(ctx context.Context) (bool, error) { return auth.Enabled(ctx, cfg.Store) }
	}
	return hosts
}
