// Package clikit holds what all commands share: connecting to a cluster, output, completion and exit statuses.
package clikit

import (
	"context"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/interrupt"
	"github.com/muster/muster/internal/util/wake"
)

// TroubleNoticeInterval is how often a waiting command checks that the cluster is reachable.
const TroubleNoticeInterval = 2 * time.Second

// Connect returns a client of --endpoints, below --prefix. The caller closes it.
func (f *ClusterFlags) Connect() (*client.Client, error) {
	c, err := f.NewClient(f.EndpointsOrDefault())
	if err != nil {
		return nil, err
	}
	return c.WithPrefix(f.Path()), nil
}

// ClientAction is the body of a command that talks to the cluster.
type ClientAction func(ctx context.Context, c *client.Client, args []string) error

// Run makes a RunE of action, whose context ends at a signal or at --timeout.
func (f *ClientFlags) Run(action ClientAction) func(*cobra.Command, []string) error {
	return f.RunInSteps(func(ctx context.Context, c *client.Client, args []string) error {
		ctx, cancel := f.Bound(ctx)
		defer cancel()
		return action(ctx, c, args)
	})
}

// RunInSteps is Run for a long action that applies --timeout to each of its steps itself.
func (f *ClientFlags) RunInSteps(action ClientAction) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if f.Timeout < 0 {
			return cmdtree.Usagef(cmd, "--timeout %v is negative", f.Timeout)
		}
		c, err := f.Connect()
		if err != nil {
			return err
		}
		defer c.Close()
		ctx, stop := interrupt.Context(cmd.Context())
		defer stop()
		return withListing(cmd, WithAdvice(action(ctx, c, args)))
	}
}

// NoteOutages says on stderr when the cluster goes away and comes back, until
// stop is called, so that a long wait cannot be mistaken for a healthy one.
func NoteOutages(cmd *cobra.Command, c *client.Client) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var noting sync.WaitGroup
	noting.Go(func() {
		for noted := false; wake.After(ctx, TroubleNoticeInterval); {
			trouble := c.Trouble()
			if trouble != nil && !noted {
				Notef(cmd, "%v; still trying", trouble)
			} else if trouble == nil && noted {
				Notef(cmd, "the cluster is back")
			}
			noted = trouble != nil
		}
	})
	return func() {
		cancel()
		noting.Wait()
	}
}

// Reach fails quickly if the cluster is unreachable. It is for commands that have no timeout by default.
func Reach(ctx context.Context, c *client.Client) error {
	ctx, cancel := context.WithTimeout(ctx, DefaultTimeout)
	defer cancel()
	_, err := c.Do(ctx, ops.ListTeams())
	if ExitStatus(err) != ExitNoCluster {
		return nil // the work itself will say what else is wrong
	}
	return err
}
