package proxy

import (
	"context"
	"io"
	"net"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

// meteredFiles adds file transfers to a metered backend. The members limit the transfers.
type meteredFiles struct {
	metering.Backend
	files func(context.Context) (backend.Files, error)
}

func (m meteredFiles) PutCode(ctx context.Context, archive io.ReaderAt, size int64) (*pb.JobCode, error) {
	files, err := m.files(ctx)
	if err != nil {
		return nil, err
	}
	return files.PutCode(ctx, archive, size)
}

func (m meteredFiles) GetCode(ctx context.Context, job string, to io.Writer) error {
	files, err := m.files(ctx)
	if err != nil {
		return err
	}
	return files.GetCode(ctx, job, to)
}

func (m meteredFiles) QueryFiles(ctx context.Context, query *pb.FileQuery) (*pb.FileAnswer, error) {
	files, err := m.files(ctx)
	if err != nil {
		return nil, err
	}
	return files.QueryFiles(ctx, query)
}

// jobVeto applies the members' rule that a port that other hosts can reach takes no anonymous jobs. The members cannot
// apply it to a proxy, since they do not know where the proxy listens.
func (cfg Config) jobVeto(listeners []net.Listener) func(context.Context) error {
	open := clientport.OffLoopback(listeners...)
	if open == nil {
		return nil
	}
	if cfg.AllowOpenJobs {
		cfg.Logger.Warn(
			"INSECURE: with --unsafe-open-jobs, whoever this proxy lets in can run code on every agent's machine",
			"address", open[0])
		return nil
	}
	return func(ctx context.Context) error {
		return refuseIfGranted(ctx, cfg.relay(), auth.AnyJobs, pb.Errorf(pb.Code_CODE_PERMISSION_DENIED,
			"this proxy takes no jobs: other hosts can reach it at %s and need no token, "+
				"so anyone could run code on the nodes; have it listen on loopback, "+
				"or start it with --unsafe-open-jobs", open[0]))
	}
}

// accessGuard stops unauthenticated callers from enabling access control with their own password to get past jobVeto.
type accessGuard struct {
	backend.Backend
	anonymous backend.Backend
}

// guardedRelay is relay, behind an accessGuard wherever jobVeto applies.
func (cfg Config) guardedRelay(listeners []net.Listener) backend.Backend {
	if cfg.AllowOpenJobs || clientport.OffLoopback(listeners...) == nil {
		return cfg.relay()
	}
	return accessGuard{cfg.relay(), cfg.Store.WithToken(auth.Nobody)}
}

func (g accessGuard) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if req.GetAuthCommand() != nil {
		if err := refuseIfGranted(ctx, g.anonymous, auth.Root, pb.Errorf(pb.Code_CODE_CONFLICT,
			"access control cannot be set up through a proxy that other hosts can reach; ask a member")); err != nil {
			return nil, err
		}
	}
	return g.Backend.Do(ctx, req)
}

// refuseIfGranted returns refusal if a caller with no credential has the permission.
func refuseIfGranted(ctx context.Context, store backend.Backend, need *pb.Permission, refusal error) error {
	_, err := store.Do(ctx, auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_Check{Check: need}}))
	if err == nil {
		return refusal
	}
	if backend.HasCode(err, pb.Code_CODE_UNAUTHENTICATED) || backend.HasCode(err, pb.Code_CODE_PERMISSION_DENIED) {
		return nil
	}
	return err
}
