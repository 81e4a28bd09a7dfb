package training

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/launch/discover"
	"github.com/muster/muster/internal/util/cmdtree"
)

// discover fills in omitted flags from the environment, and reports what it found. It
// returns what the ranks need to share a machine with other tasks' ranks.
func (f *nodeFlags) discover(cmd *cobra.Command) (rankEnv func(localRank int) []string, err error) {
	sized := cmd.Flags().Changed("nnodes") // on the command line, since only that overrules the environment
	if err := f.takeTorchrunVariables(cmd); err != nil {
		return nil, err
	}
	if rankEnv, err = f.followScheduler(cmd); err != nil || sized {
		return rankEnv, err
	}
	return rankEnv, f.checkNotAlone(cmd)
}

func (f *nodeFlags) followScheduler(cmd *cobra.Command) (rankEnv func(localRank int) []string, err error) {
	given := cmd.Flags().Changed
	if given("nnodes") && sameSize(f.nnodes, "1") {
		return nil, nil // a job of its own, whatever the other tasks do
	}
	place, err := discover.Find(thisHost())
	switch {
	case err != nil && given("rdzv-id") && given("nnodes") && given("node-rank") && given("nproc-per-node"):
		clikit.Notef(cmd, "using only the flags: %v", err)
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("%w\nCorrect that, or give --rdzv-id, --nnodes, --node-rank and --nproc-per-node", err)
	case place == nil:
		return nil, nil
	case place.Nodes == 0 && !given("nnodes"):
		return nil, cmdtree.Usagef(cmd, "%s makes this node %d, but does not say of how many; give --nnodes, which "+
			"is 1 if each is a job of its own",
			place.Scheduler, place.NodeRank)
	}

	var taken, overruled []string
	for _, found := range []struct {
		flag, value string
		known       bool
	}{
		{"rdzv-id", place.RunID, place.RunID != ""},
		{"nnodes", strconv.Itoa(place.Nodes), place.Nodes > 0},
		{"node-rank", strconv.Itoa(place.NodeRank), true},
		{"nproc-per-node", strconv.Itoa(place.Ranks), true},
	} {
		switch setting := "--" + found.flag + " " + found.value; {
		case !found.known:
		case !given(found.flag):
			if err := cmd.Flags().Set(found.flag, found.value); err != nil {
				return nil, err
			}
			taken = append(taken, setting)
		case cmd.Flags().Lookup(found.flag).Value.String() != found.value:
			overruled = append(overruled, setting)
		}
	}
	if len(taken) > 0 {
		clikit.Notef(cmd, "found under %s: %s", place.Scheduler, strings.Join(taken, " "))
	}
	if len(overruled) > 0 {
		clikit.Notef(cmd, "the flags overrule what %s suggests: %s", place.Scheduler, strings.Join(overruled, " "))
	}
	if f.nnodes != strconv.Itoa(place.Nodes) {
		place.Machines = 0 // a round may not have them all
	}
	return func(localRank int) []string { return place.LocalEnv(localRank, f.cfg.Ranks) }, nil
}
