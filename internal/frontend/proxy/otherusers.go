package proxy

import (
	"context"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/origin"
	pb "github.com/muster/muster/proto/muster/v1"
)

// userGuard applies the members' rule that, while access control is off, other OS users of this machine may not run
// code. The members cannot apply it here, since they see only the proxy's user.
type userGuard struct {
	backend.Backend
	cluster backend.Backend
}

func (cfg Config) guardUsers(store backend.Backend) backend.Backend {
	if cfg.AllowOpenJobs {
		return store
	}
	if err := origin.CanCheckUsers(); err != nil {
		cfg.Logger.Warn("INSECURE: " + err.Error() + "; turn on access control")
		return store
	}
	return userGuard{store, cfg.Store}
}

func (g userGuard) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if err := g.check(ctx, req); err != nil {
		return nil, err
	}
	return g.Backend.Do(ctx, req)
}

func (g userGuard) Start(ctx context.Context, req *pb.Request) func() (*pb.Response, error) {
	if err := g.check(ctx, req); err != nil {
		return backend.Failed(err)
	}
	return g.Backend.Start(ctx, req)
}

func (g userGuard) check(ctx context.Context, req *pb.Request) *pb.Error {
	return clientport.CheckJobs(ctx, req, "proxy", func(ctx context.Context) (bool, error) {
		return auth.Enabled(ctx, g.cluster)
	})
}
