package clikit

import (
	"context"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/lists"
)

// DefaultTimeout outlasts an election, and suits any command that does not wait.
const DefaultTimeout = 5 * time.Second

// ClusterFlags say which cluster a command talks to, and below which prefix.
type ClusterFlags struct {
	Endpoints []string
	prefix    string
	credentialFlags
}

// AddClusterFlags adds --endpoints and the credentials.
func AddClusterFlags(cmd *cobra.Command) *ClusterFlags {
	f := &ClusterFlags{}
	cmdtree.Section(cmd.Flags(), "Flags for reaching the cluster", func(flags *pflag.FlagSet) {
		flags.StringSliceVar(&f.Endpoints, "endpoints", nil,
			"the `members` to talk to, as comma-separated host:port or URLs (default $MUSTER_ENDPOINTS, else "+
				serverflags.DefaultEndpoint+")")
		f.add(flags)
	})
	return f
}

// AddPrefixedFlags adds --prefix too, for a command that works on a part of the keyspace.
func AddPrefixedFlags(cmd *cobra.Command) *ClusterFlags {
	f := AddClusterFlags(cmd)
	cmd.Flags().StringVar(&f.prefix, "prefix", "", "work below this `path`: the key K is stored as path/K")
	cmdtree.CompleteFlag(cmd, "prefix", f.Complete(KeyPaths))
	return f
}

// NamedEndpoints returns what the flag or the environment names, which may be nothing.
func (f *ClusterFlags) NamedEndpoints() []string {
	if len(f.Endpoints) > 0 {
		return serverflags.SplitList(strings.Join(f.Endpoints, ","))
	}
	return serverflags.SplitList(os.Getenv("MUSTER_ENDPOINTS"))
}

// EndpointsOrDefault is NamedEndpoints, or else the member that a bare `muster serve` starts.
func (f *ClusterFlags) EndpointsOrDefault() []string {
	if named := f.NamedEndpoints(); len(named) > 0 {
		return named
	}
	return []string{serverflags.DefaultEndpoint}
}

// Path returns --prefix without the closing slash that people add from habit.
func (f *ClusterFlags) Path() string { return strings.TrimSuffix(f.prefix, "/") }

// ClientFlags are the flags of a command that asks the cluster something and prints the answer.
type ClientFlags struct {
	*ClusterFlags
	Timeout time.Duration
}

// AddClientFlags is for a command on the whole cluster. timeout is the default of --timeout, and known completes
// the first arguments.
func AddClientFlags(cmd *cobra.Command, timeout time.Duration, known ...NameSource) *ClientFlags {
	return AddClusterFlags(cmd).withOutputFlags(cmd, timeout, known)
}

// AddKeyFlags is AddClientFlags with --prefix.
func AddKeyFlags(cmd *cobra.Command, timeout time.Duration, known ...NameSource) *ClientFlags {
	return AddPrefixedFlags(cmd).withOutputFlags(cmd, timeout, known)
}

// HideJSON is for a command that prints nothing. It takes --json all the same, so that a script can give that to every
// command.
func HideJSON(cmd *cobra.Command) { cmd.Flags().Lookup("json").Hidden = true }

func (f *ClusterFlags) withOutputFlags(cmd *cobra.Command, timeout time.Duration, known []NameSource) *ClientFlags {
	flags := &ClientFlags{ClusterFlags: f}
	usage := "give up after this long; 0 means never"
	if timeout == 0 {
		usage = "give up after this long (default: never)"
	}
	AddJSONFlag(cmd)
	cmd.Flags().DurationVar(&flags.Timeout, "timeout", timeout, usage)
	if len(known) > 0 {
		cmd.ValidArgsFunction = cmdtree.Positions(lists.Map(known, f.Complete)...)
	}
	return flags
}

// AddWaitFlag adds a --wait that lifts the default of --timeout.
func (f *ClientFlags) AddWaitFlag(cmd *cobra.Command, usage string) *bool {
	wait := cmd.Flags().Bool("wait", false, usage+"; --timeout then defaults to never")
	cmd.PreRun = func(*cobra.Command, []string) {
		if *wait && !cmd.Flags().Changed("timeout") {
			f.Timeout = 0
		}
	}
	return wait
}

// Bound applies --timeout to ctx.
func (f *ClientFlags) Bound(ctx context.Context) (context.Context, context.CancelFunc) {
	if f.Timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, f.Timeout)
}

// NewCommand returns a command on the whole cluster, with the default timeout. known completes its arguments.
func NewCommand(use, short, example string, known ...NameSource) (*cobra.Command, *ClientFlags) {
	cmd := &cobra.Command{Use: use, Short: short, Example: "  " + example}
	return cmd, AddClientFlags(cmd, DefaultTimeout, known...)
}

// NewChange is NewCommand for a command that has no flags of its own and prints nothing.
func NewChange(use, short, example string, action ClientAction, known ...NameSource) *cobra.Command {
	cmd, flags := NewCommand(use, short, example, known...)
	HideJSON(cmd)
	cmd.RunE = flags.Run(action)
	return cmd
}

// NewQuery is NewCommand for a command that has neither flags nor arguments of its own, and prints what ask returns.
func NewQuery[T any](use, short, example string,
	ask func(*client.Client, context.Context) (T, error), show func(*cobra.Command, T) error,
) *cobra.Command {
	cmd, flags := NewCommand(use, short, example)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) error {
		answer, err := ask(c, ctx)
		if err != nil {
			return err
		}
		return show(cmd, answer)
	})
	return cmd
}
