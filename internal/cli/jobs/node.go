package jobs

import (
	"cmp"
	"context"
	"fmt"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
	pb "github.com/muster/muster/proto/muster/v1"
)

func NewNodeCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:   "node",
		Short: "List the machines that run jobs, and take them out of service",
		Example: `  muster node list
  muster node drain gpu7 --reason "fan failure"`,
	},
		clikit.NewQuery("list", "List the nodes, what is free on them, and their jobs", "muster node list",
			(*client.Client).Nodes, printNodes),
		newNodeDrainCommand(),
		clikit.NewChange("resume NAME", "Let a drained node take jobs again", "muster node resume gpu7",
			func(ctx context.Context, c *client.Client, args []string) error { return c.ResumeNode(ctx, args[0]) },
			clikit.NodeNames),
		clikit.NewChange("remove NAME", "Forget a lost node", "muster node remove gpu7",
			func(ctx context.Context, c *client.Client, args []string) error { return c.RemoveNode(ctx, args[0]) },
			clikit.NodeNames))
}

type nodeJSON struct {
	Name     string         `json:"name"`
	State    string         `json:"state"`
	GPUs     uint32         `json:"gpus"`
	FreeGPUs uint32         `json:"free_gpus"`
	Jobs     []string       `json:"jobs"`
	Node     clikit.RawJSON `json:"node"`
}

func printNodes(cmd *cobra.Command, uses []*pb.NodeUse) error {
	rows := [][]string{{"NAME", "STATE", "ADDRESS", "FREE GPUS", "FREE CPUS", "FREE MEMORY", "LABELS", "JOBS"}}
	var shown []nodeJSON
	for _, use := range uses {
		node, spec := use.GetNode(), use.GetNode().GetSpec()
		jobs := append([]string{}, use.GetJobs()...)
		shown = append(shown, nodeJSON{
			spec.GetName(), node.Word(), spec.GetGpus(), use.GetFreeGpus(), jobs, clikit.RawJSON{Message: node},
		})
		rows = append(rows, []string{
			spec.GetName(), nodeState(node), cmp.Or(spec.GetAddress(), "-"),
			fmt.Sprint(use.GetFreeGpus(), " of ", spec.GetGpus()),
			fmt.Sprint(use.GetFreeCpus(), " of ", spec.GetCpus()), humanize.IBytes(uint64(use.GetFreeMemoryBytes())),
			cmp.Or(clikit.Pairs(spec.GetLabels()), "-"), clikit.Few(use.GetJobs()),
		})
	}
	return clikit.PrintList(cmd, shown, rows, "there are no nodes; run 'muster agent' on each machine")
}

func nodeState(node *pb.Node) string {
	state := node.Word()
	if node.GetLease() == 0 {
		if state += " for " + clikit.Age(node.GetSinceUnixMs()); node.GetDraining() {
			state += ", draining"
		}
	}
	if node.GetDrainReason() != "" {
		state += " (" + node.GetDrainReason() + ")"
	}
	return state
}

func newNodeDrainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain NAME",
		Short: "Keep new jobs off a node",
		Long: "Keep new jobs off a node until it is resumed, even if its agent restarts. Its jobs run on, unless " +
			"--evict is given.",
		Example: `  muster node drain gpu7 --reason "driver upgrade"
  muster node drain gpu7 --evict`,
	}
	flags := clikit.AddClientFlags(cmd, clikit.DefaultTimeout, clikit.NodeNames)
	drain := &pb.DrainNode{}
	cmd.Flags().StringVar(&drain.Reason, "reason", "", "a `note` for 'muster node list'")
	cmd.Flags().BoolVar(&drain.Evict, "evict", false,
		"also stop its jobs gracefully and queue them again, at no cost in restarts")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		drain.Name = args[0]
		use, err := c.DrainNode(ctx, drain)
		if err != nil {
			return err
		}
		return printNodes(cmd, []*pb.NodeUse{use})
	})
	return cmd
}
