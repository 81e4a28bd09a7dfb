package proxy

import (
	"context"
	"io"
	"net"

	"github.com/muster/muster/internal/auth"
	"github.com/muster/muster/internal/backend"
	"github.com/muster/muster/internal/clientport"
	"github.com/muster/muster/internal/load"
	pb "github.com/muster/muster/proto/muster/v1"
)

// meteredFiles adds transfers, which the members bound, to a metered backend.
type meteredFiles struct {
	load.Backend
	files backend.Files
}

func (m meteredFiles) PutCode(ctx context.Context, archive io.ReaderAt, size int64) (*pb.JobCode, error) {
	return m.files.PutCode(ctx, archive, size)
}

func (m meteredFiles) GetCode(ctx context.Context, job string, to io.Writer) error {
	return m.files.GetCode(ctx, job, to)
}

func (m meteredFiles) QueryFiles(ctx context.Context, query *pb.FileQuery) (*pb.FileAnswer, error) {
	return m.files.QueryFiles(ctx, query)
}

// jobVeto is the members' rule for a port that other hosts can reach. They cannot
// apply it to this one, since they do not know where a proxy listens.
func (cfg Config) jobVeto(listeners []net.Listener) func(context.Context) error {
	open := clientport.OffLoopback(listeners...)
	if open == nil {
		return nil
	}
	if cfg.AllowOpenJobs {
		cfg.Logger.Warn("INSECURE: with --unsafe-open-jobs, whoever this proxy lets in can run code on every agent's machine", "address", open[0])
		return nil
	}
	return func(ctx context.Context) error {
		// With no credential, this asks as any stranger would.
		_, err := cfg.relay().Do(ctx, auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_Check{Check: auth.AnyJobs}}))
		if err == nil {
			return pb.Errorf(pb.Code_CODE_PERMISSION_DENIED, "this proxy takes no jobs: other hosts can reach it at %s and need no token, "+
				"so anyone could run code on the nodes; have it listen on loopback, or start it with --unsafe-open-jobs", open[0])
		}
		if code := pb.AsError(err).GetCode(); code == pb.Code_CODE_UNAUTHENTICATED || code == pb.Code_CODE_PERMISSION_DENIED {
			return nil
		}
		return err
	}
}
