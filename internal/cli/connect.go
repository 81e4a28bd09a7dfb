package cli

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	pb "github.com/muster/muster/proto/muster/v1"
)

// troubleNoticeInterval is how often a command that is waiting looks whether the cluster is there.
const troubleNoticeInterval = 2 * time.Second

// connect returns a client of --endpoints, below --prefix. The caller closes it.
func (f *clusterFlags) connect() (*client.Client, error) {
	c, err := f.newClient(f.endpointsOrDefault())
	if err != nil {
		return nil, err
	}
	return c.WithPrefix(f.path()), nil
}

// clientAction is the body of a command that talks to the cluster.
type clientAction func(ctx context.Context, c *client.Client, args []string) error

// run makes a RunE of action, whose context ends at a signal or at --timeout.
func (f *clientFlags) run(action clientAction) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if f.timeout < 0 {
			return usageErrorf(cmd, "--timeout %v is negative", f.timeout)
		}
		c, err := f.connect()
		if err != nil {
			return err
		}
		defer c.Close()
		ctx, stop := signalContext(cmd)
		defer stop()
		ctx, cancel := f.bound(ctx)
		defer cancel()
		return withAdvice(action(ctx, c, args))
	}
}

// withAdvice adds what to do next to an error that is the cluster's fault.
func withAdvice(err error) error {
	switch pb.AsError(err).GetCode() {
	case pb.Code_CODE_UNREACHABLE:
		return fmt.Errorf("%w\nCheck --endpoints or MUSTER_ENDPOINTS, and for TLS --cacert, --cert and --key; 'muster dev' starts a cluster on this machine", err)
	case pb.Code_CODE_NO_QUORUM:
		return fmt.Errorf("%w\nA majority of the members must run and reach each other; see 'muster status'", err)
	case pb.Code_CODE_UNAUTHENTICATED:
		return fmt.Errorf("%w\nCheck --user and --password-file, or MUSTER_USER, MUSTER_PASSWORD and MUSTER_TOKEN", err)
	default:
		return err
	}
}

// noteOutages says on stderr when the cluster goes away and comes back, until
// stop is called, so that a long wait cannot be mistaken for a healthy one.
func noteOutages(cmd *cobra.Command, c *client.Client) (stop func()) {
	done := make(chan struct{})
	var noting sync.WaitGroup
	noting.Go(func() {
		for noted := false; ; {
			select {
			case <-done:
				return
			case <-time.After(troubleNoticeInterval):
			}
			trouble := c.Trouble()
			if trouble != nil && !noted {
				notef(cmd, "%v; still trying", trouble)
			} else if trouble == nil && noted {
				notef(cmd, "the cluster is back")
			}
			noted = trouble != nil
		}
	})
	return func() {
		close(done)
		noting.Wait()
	}
}
