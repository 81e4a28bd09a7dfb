package cli

import (
	"context"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/cmdtree"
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
	return f.runInSteps(func(ctx context.Context, c *client.Client, args []string) error {
		ctx, cancel := f.bound(ctx)
		defer cancel()
		return action(ctx, c, args)
	})
}

// runInSteps is run for long work, which applies --timeout to each of its steps by itself.
func (f *clientFlags) runInSteps(action clientAction) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if f.timeout < 0 {
			return cmdtree.Usagef(cmd, "--timeout %v is negative", f.timeout)
		}
		c, err := f.connect()
		if err != nil {
			return err
		}
		defer c.Close()
		ctx, stop := signalContext(cmd)
		defer stop()
		return withListing(cmd, withAdvice(action(ctx, c, args)))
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

// reach fails soon if there is no cluster, for a command whose work may rightly take long.
func reach(ctx context.Context, c *client.Client) error {
	ctx, cancel := context.WithTimeout(ctx, defaultTimeout)
	defer cancel()
	_, err := c.Do(ctx, ops.JobQuery(&pb.JobQuery{Query: &pb.JobQuery_ListTeams{ListTeams: &pb.ListTeams{}}}))
	if exitStatus(err) != exitNoCluster {
		return nil // the work itself will say what else is wrong
	}
	return err
}
