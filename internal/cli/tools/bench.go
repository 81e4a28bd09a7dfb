package tools

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/tools/bench"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/interrupt"
)

func NewBenchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench WORK",
		Short: "Measure a running cluster",
		Long: `Put load on a running cluster and measure it. With --protocol, the endpoints may
also be an etcd, a 'muster proxy' or PyTorch's own TCPStore. WORK is one of:

  put, get, add  each client repeats the operation; add shares one counter
  barrier        the clients are ranks that meet, --rounds times
  join           the clients are hosts that connect, form a round and meet
  wake           a write at the first endpoint wakes a waiter at the last
  leases         one lease for each client is kept alive while you break things
  failover       one client writes while you break things; "max" is the longest gap
  jobs           one client puts while the scheduler is busy with --nodes simulated
                 nodes and --queued waiting jobs; the cluster must have no agents
  submit         jobs on real agents, from submission to running

It exits with 1 if a lease or an acknowledged write was lost.`,
		Example: `  muster bench put --clients 512
  muster bench get --protocol etcd --endpoints 127.0.0.1:2379 --json
  muster bench barrier --protocol tcpstore --endpoints 127.0.0.1:29500 --clients 8192`,
		ValidArgsFunction: cmdtree.Positions(cmdtree.Words(bench.Works()...)),
	}
	cluster := clikit.AddPrefixedFlags(cmd)
	options := bench.Defaults()
	flags := cmd.Flags()
	clikit.AddJSONFlag(cmd)
	flags.StringVar(&options.Protocol, "protocol", options.Protocol,
		"the `protocol` to speak: "+strings.Join(bench.Protocols, ", "))
	cmdtree.CompleteFlag(cmd, "protocol", cmdtree.Words(bench.Protocols...))
	flags.IntVar(&options.Clients, "clients", options.Clients, "callers, ranks, hosts or leases")
	flags.IntVar(&options.Connections, "connections", options.Connections,
		"connections that the clients share; over tcpstore each has its own")
	flags.DurationVar(&options.Duration, "duration", options.Duration,
		"how long to run, at most "+bench.MaxDuration.String())
	flags.Int64Var(&options.Count, "count", 0, "stop sooner, after this many operations")
	flags.IntVar(&options.Keys, "keys", options.Keys, "put: how many different keys")
	flags.IntVar(&options.ValueBytes, "value-bytes", options.ValueBytes, "the size of each value")
	flags.IntVar(&options.Rounds, "rounds", options.Rounds, "barrier: how many times")
	flags.IntVar(&options.RanksPerHost, "ranks-per-host", options.RanksPerHost, "join: ranks on each host")
	flags.DurationVar(&options.TTL, "ttl", options.TTL, "leases: their time to live")
	flags.IntVar(&options.Nodes, "nodes", options.Nodes, "jobs: simulated nodes, of 8 GPUs each")
	flags.IntVar(&options.Queued, "queued", options.Queued, "jobs: how many wait")
	flags.BoolVar(&options.Keep, "keep", false, "leave the keys that were written, below --prefix or "+options.Prefix)

	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		ctx, stop := interrupt.Context(cmd.Context())
		defer stop()
		options.Endpoints = cluster.EndpointsOrDefault()
		options.Prefix = cmp.Or(cluster.Path(), options.Prefix)
		if options.Client, err = cluster.ClientConfig(nil); err != nil {
			return err
		}
		var seconds, before int64
		options.Progress = func(operations int64) {
			seconds++
			cmd.PrintErrf("%4ds  %d operations (+%d)\n", seconds, operations, operations-before)
			before = operations
		}
		result, err := bench.Run(ctx, args[0], options)
		if err != nil {
			return clikit.WithAdvice(err)
		}
		if err = printBenchResult(cmd, result); err == nil && result.Lost > 0 {
			return clikit.ExitErrorf(clikit.ExitNo, "%d were lost", result.Lost)
		}
		return err
	}
	return cmd
}

func printBenchResult(cmd *cobra.Command, r bench.Result) error {
	millis := func(value float64) string { return fmt.Sprintf("%.3f ms", value) }
	rows := [][]string{
		{"WORK", "PROTOCOL", "CLIENTS", "OPERATIONS", "PER SECOND", "P50", "P99", "MAX", "REFUSED", "LOST"},
		{
			r.Work, r.Protocol, fmt.Sprint(r.Clients), fmt.Sprint(r.Operations), fmt.Sprintf("%.0f", r.PerSecond),
			millis(r.P50Millis), millis(r.P99Millis), millis(r.MaxMillis), fmt.Sprint(r.Refused), fmt.Sprint(r.Lost),
		},
	}
	for _, d := range r.Details {
		rows = append(rows, []string{
			d.What, "", "", "", "", millis(d.P50Millis), millis(d.P99Millis), millis(d.MaxMillis), "",
		})
	}
	return clikit.PrintDetails(cmd, r, rows)
}
