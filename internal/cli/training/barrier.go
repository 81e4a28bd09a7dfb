package training

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/safetext"
	pb "github.com/muster/muster/proto/muster/v1"
)

type barrierJSON struct {
	Absent []absentJSON     `json:"absent"`
	Values []clikit.KeyJSON `json:"values,omitempty"`
}

type absentJSON struct {
	First    int    `json:"first"`
	Last     int    `json:"last"`
	Host     string `json:"host,omitempty"`
	SilentMs *int64 `json:"silent_ms,omitempty"`
	Lost     bool   `json:"lost,omitempty"`
}

// barrierCommand is "muster barrier" with its flags.
type barrierCommand struct {
	*cobra.Command
	*clikit.ClientFlags
	arrival        client.Arrival
	values         []string
	ttl            time.Duration
	global, delete bool
}

func NewBarrierCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "barrier NAME --rank R --size N",
		Short: "Wait until all ranks have arrived",
		Long: `Arrive at a barrier, and wait until all its ranks have. At --timeout, name the
absent ranks and exit with 1. It is safe to repeat: a rank counts once, and a barrier
stays open. With --value, print every rank's value, one a line.

In a rank of a job, the barrier belongs to the job's round, so that each restart
has its own and absent ranks are named with their hosts.`,
		Example: `  muster barrier data-ready --prefix trial1 --rank 3 --size 80 --timeout 5m
  muster barrier hosts --value "$(hostname -i)"   # under muster run
  muster barrier data-ready --prefix trial1 --delete`,
		DisableFlagsInUseLine: true,
	}
	b := &barrierCommand{Command: cmd, ClientFlags: clikit.AddKeyFlags(cmd, 10*time.Minute)}
	flags := cmd.Flags()
	flags.IntSliceVar(&b.arrival.Ranks, "rank", nil, "the `rank` that arrives, from 0; may be repeated (default $RANK)")
	flags.IntVar(&b.arrival.Size, "size", 0, "how many ranks the barrier waits for (default $WORLD_SIZE)")
	flags.StringArrayVar(&b.values, "value", nil, "gather this `text`; give one for each --rank")
	flags.StringVar(&b.arrival.Host, "node-name", "", "this caller's `name` in errors (default: its host name)")
	flags.DurationVar(&b.ttl, "ttl", 30*time.Second,
		"fail the barrier for all if this caller sends no heartbeat for this long; 0 means never")
	flags.BoolVar(&b.global, "global", false, "in a rank of a job, use a barrier that does not belong to the round")
	flags.BoolVar(&b.delete, "delete", false, "do not arrive, but free the name for another use")
	cmd.RunE = b.ClientFlags.Run(b.act)
	return cmd
}

func (b *barrierCommand) act(ctx context.Context, c *client.Client, args []string) error {
	if text := os.Getenv("MUSTER_FENCE"); text != "" && !b.global {
		fence, err := pb.ParseToken(text)
		if err != nil {
			return fmt.Errorf("MUSTER_FENCE: %w", err)
		}
		c = c.WithPrefix("round-" + fence.Text()).WithFence(fence)
	}
	if b.delete {
		return c.DeleteBarrier(ctx, args[0])
	}
	if err := b.complete(); err != nil {
		return err
	}
	stopNoting := clikit.NoteOutages(b.Command, c)
	values, err := b.pass(ctx, c, args[0])
	stopNoting()
	absent, timedOut := errors.AsType[*client.AbsentError](err)
	switch {
	case timedOut && clikit.WantsJSON(b.Command):
		return errors.Join(err, clikit.PrintJSON(b.Command, barrierJSONOf(absent.Absent, nil)))
	case err != nil:
		return err
	case clikit.WantsJSON(b.Command):
		return clikit.PrintJSON(b.Command, barrierJSONOf(nil, values))
	}
	for _, value := range values {
		if err := clikit.PrintLine(b.Command, "%s", safetext.Cell(string(value))); err != nil {
			return err
		}
	}
	return nil
}

// complete takes what the flags leave out from a rank's environment.
func (b *barrierCommand) complete() error {
	for _, fallback := range [][2]string{{"rank", "RANK"}, {"size", "WORLD_SIZE"}} {
		flag, variable := fallback[0], fallback[1]
		switch value := os.Getenv(variable); {
		case b.Flags().Changed(flag):
		case value == "":
			return cmdtree.Usagef(b.Command, "give --%s, or set %s", flag, variable)
		case b.Flags().Set(flag, value) != nil:
			return cmdtree.Usagef(b.Command,
				"there is no --%s, and %s is %q, which is not a number", flag, variable, value)
		}
	}
	for _, value := range b.values {
		b.arrival.Values = append(b.arrival.Values, []byte(value))
	}
	return nil
}

func (b *barrierCommand) pass(ctx context.Context, c *client.Client, name string) (_ [][]byte, err error) {
	// These steps are outside --timeout, so that even the shortest one names the absent.
	aside := func() (context.Context, context.CancelFunc) {
		return context.WithTimeout(context.WithoutCancel(ctx), clikit.DefaultTimeout)
	}
	if b.ttl != 0 {
		b.arrival.Lease, err = c.Grant(ctx, b.ttl)
		if clikit.TimedOut(err) {
			ctx, cancel := aside()
			defer cancel()
			b.arrival.Lease, err = c.Grant(ctx, b.ttl)
		}
		if err != nil {
			return nil, err
		}
		keeper := c.KeepAlive(context.WithoutCancel(ctx), b.arrival.Lease)
		defer func() {
			keeper.Stop()
			ctx, cancel := aside()
			defer cancel()
			_ = c.Revoke(ctx, b.arrival.Lease) // or else it expires
		}()
	}
	if len(b.values) > 0 {
		return c.Gather(ctx, name, b.arrival)
	}
	return nil, c.Barrier(ctx, name, b.arrival)
}

func barrierJSONOf(absent []client.AbsentRanks, values [][]byte) barrierJSON {
	shown := barrierJSON{Absent: make([]absentJSON, len(absent)), Values: make([]clikit.KeyJSON, len(values))}
	for i, ranks := range absent {
		shown.Absent[i] = absentJSON{First: ranks.First, Last: ranks.Last, Host: ranks.Host, Lost: ranks.Lost}
		if ranks.Host != "" && !ranks.Lost {
			shown.Absent[i].SilentMs = new(ranks.Silent.Milliseconds())
		}
	}
	for i, value := range values {
		shown.Values[i].Value, shown.Values[i].ValueBase64 = clikit.TextOrBytes(value)
	}
	return shown
}
