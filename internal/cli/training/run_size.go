package training

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/launch/discover"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/textfile"
)

// takeTorchrunVariables fills in omitted flags from torchrun's PET_ variables. Those are all that
// Kubeflow tells a launcher.
func (f *nodeFlags) takeTorchrunVariables(cmd *cobra.Command) error {
	flags := []string{"rdzv-id", "nnodes", "node-rank", "nproc-per-node", "max-restarts"}
	if cmd.Flags().Changed("nnodes") {
		if size := strings.TrimSpace(os.Getenv("PET_NNODES")); size != "" && !sameSize(size, f.nnodes) {
			clikit.Notef(cmd, "the flags overrule what the environment suggests: PET_NNODES=%s", size)
		}
		if sameSize(f.nnodes, "1") {
			// A job of its own. Under a shared id, all pods but one would be spares and run nothing.
			flags = []string{"nproc-per-node", "max-restarts"}
		}
	}
	var taken []string
	for _, flag := range flags {
		name := "PET_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
		value := strings.TrimSpace(os.Getenv(name))
		// Every job that names no id has torchrun's "none", and their nodes would mix.
		if value == "" || cmd.Flags().Changed(flag) || flag == "rdzv-id" && value == "none" {
			continue
		}
		if err := cmd.Flags().Set(flag, value); err != nil {
			return cmdtree.Usagef(cmd, "%s: %v", name, err)
		}
		taken = append(taken, name+"="+value)
	}
	if len(taken) > 0 {
		clikit.Notef(cmd, "found in the environment: %s", strings.Join(taken, " "))
	}
	return nil
}

// sameSize compares two values of --nnodes, of which N is short for N:N.
func sameSize(a, b string) bool { return a == b || a == b+":"+b || b == a+":"+a }

// checkNotAlone is for a node that was not told --nnodes. If it is about to run as a job of its own while the
// environment describes other nodes, each of those would train alone and succeed.
func (f *nodeFlags) checkNotAlone(cmd *cobra.Command) error {
	if !sameSize(f.nnodes, "1") {
		return nil
	}
	count := func(name string) int {
		n, _ := strconv.Atoi(strings.TrimSpace(os.Getenv(name))) // a value that is not a number counts as 0
		return n
	}
	var signs []string
	nodes := count("MUSTER_NODE_COUNT")
	if nodes > 1 {
		signs = append(signs, fmt.Sprint("MUSTER_NODE_COUNT=", nodes))
	}
	// WORLD_SIZE counts ranks, but some outer launchers count nodes with it, and give each its place.
	placed, rank := os.Getenv("RANK") != "", count("RANK")
	if nodes != 1 { // an agent sets NODE_RANK for every job
		placed, rank = placed || os.Getenv("NODE_RANK") != "", max(rank, count("NODE_RANK"))
	}
	if size := count("WORLD_SIZE"); size > 1 && (size > f.cfg.Ranks || rank > 0 || placed && size < f.cfg.Ranks) {
		signs = append(signs, fmt.Sprint("WORLD_SIZE=", size))
	}
	if place, _ := discover.Find(thisHost()); place != nil && place.Nodes > 1 {
		signs = append(signs, fmt.Sprintf("%d tasks under %s", place.Nodes, place.Scheduler))
	}
	if len(signs) == 0 {
		return nil
	}
	return cmdtree.Usagef(cmd, "the environment describes a larger job (%s), but this node would train alone; "+
		"give --nnodes and --rdzv-id, or --nnodes 1 if each is a job of its own", strings.Join(signs, ", "))
}

func thisHost() discover.Host {
	name, _ := os.Hostname() // without the name, less is discovered
	read := func(path string) ([]byte, error) { return textfile.Read(path, 16*textfile.MiB) }
	return discover.Host{Getenv: os.Getenv, ReadFile: read, Name: name}
}
