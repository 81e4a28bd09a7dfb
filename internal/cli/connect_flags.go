package cli

import (
	"context"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/util/cmdtree"
)

const (
	// defaultTimeout outlasts an election, and suits any command that does not wait.
	defaultTimeout = 5 * time.Second

	jsonUsage = "print each result as a line of JSON"
)

// clusterFlags say which cluster a command talks to, and below which prefix.
type clusterFlags struct {
	endpoints []string
	prefix    string
	credentialFlags
}

// addClusterFlags adds --endpoints and the credentials.
func addClusterFlags(cmd *cobra.Command) *clusterFlags {
	f := &clusterFlags{}
	cmdtree.Section(cmd.Flags(), "Flags for reaching the cluster", func(flags *pflag.FlagSet) {
		flags.StringSliceVar(&f.endpoints, "endpoints", nil,
			"the `members` to talk to, as comma-separated host:port or URLs (default $MUSTER_ENDPOINTS, else "+serverflags.DefaultEndpoint+")")
		f.add(flags)
	})
	return f
}

// addPrefixedFlags adds --prefix too, for a command that works on a part of the keyspace.
func addPrefixedFlags(cmd *cobra.Command) *clusterFlags {
	f := addClusterFlags(cmd)
	cmd.Flags().StringVar(&f.prefix, "prefix", "", "work below this `path`: the key K is stored as path/K")
	cmdtree.CompleteFlag(cmd, "prefix", f.complete(keyPaths))
	return f
}

// namedEndpoints returns what the flag or the environment names, which may be nothing.
func (f *clusterFlags) namedEndpoints() []string {
	if len(f.endpoints) > 0 {
		return serverflags.SplitList(strings.Join(f.endpoints, ","))
	}
	return serverflags.SplitList(os.Getenv("MUSTER_ENDPOINTS"))
}

// endpointsOrDefault is namedEndpoints, or else the member that a bare `muster serve` starts.
func (f *clusterFlags) endpointsOrDefault() []string {
	if named := f.namedEndpoints(); len(named) > 0 {
		return named
	}
	return []string{serverflags.DefaultEndpoint}
}

// path returns --prefix without the closing slash that people add from habit.
func (f *clusterFlags) path() string { return strings.TrimSuffix(f.prefix, "/") }

// clientFlags are the flags of a command that asks the cluster something and prints the answer.
type clientFlags struct {
	*clusterFlags
	json    bool
	timeout time.Duration
}

// addClientFlags is for a command on the whole cluster. timeout is the default of --timeout.
func addClientFlags(cmd *cobra.Command, timeout time.Duration) *clientFlags {
	return addClusterFlags(cmd).andAnswer(cmd, timeout)
}

// addKeyFlags is addClientFlags with --prefix.
func addKeyFlags(cmd *cobra.Command, timeout time.Duration) *clientFlags {
	return addPrefixedFlags(cmd).andAnswer(cmd, timeout)
}

// hideJSON is for a command that prints nothing. It takes --json all the same, so that a script can give that to every command.
func hideJSON(cmd *cobra.Command) { cmd.Flags().Lookup("json").Hidden = true }

func (f *clusterFlags) andAnswer(cmd *cobra.Command, timeout time.Duration) *clientFlags {
	flags, usage := &clientFlags{clusterFlags: f}, "give up after this long; 0 means never"
	if timeout == 0 {
		usage = "give up after this long (default: never)"
	}
	cmd.Flags().BoolVar(&flags.json, "json", false, jsonUsage)
	cmd.Flags().DurationVar(&flags.timeout, "timeout", timeout, usage)
	return flags
}

// addWaitFlag adds a --wait that lifts the default of --timeout.
func (f *clientFlags) addWaitFlag(cmd *cobra.Command, usage string) *bool {
	wait := cmd.Flags().Bool("wait", false, usage+"; --timeout then defaults to never")
	cmd.PreRun = func(*cobra.Command, []string) {
		if *wait && !cmd.Flags().Changed("timeout") {
			f.timeout = 0
		}
	}
	return wait
}

// bound applies --timeout to ctx.
func (f *clientFlags) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	if f.timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, f.timeout)
}
