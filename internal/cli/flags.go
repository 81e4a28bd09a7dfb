package cli

import (
	"context"
	"os"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/cobra"
)

const (
	defaultEndpoint = "127.0.0.1:2379"
	// defaultTimeout outlasts an election, and suits any command that does not wait.
	defaultTimeout = 5 * time.Second
)

// clusterFlags say which cluster a command talks to, and below which prefix.
type clusterFlags struct {
	endpoints []string
	prefix    string
	credentialFlags
}

// addClusterFlags adds --endpoints, --prefix and the credentials.
func addClusterFlags(cmd *cobra.Command) *clusterFlags {
	f := &clusterFlags{}
	cmd.Flags().StringSliceVar(&f.endpoints, "endpoints", nil,
		"members to talk to, as comma-separated host:port or URLs (default $MUSTER_ENDPOINTS, else "+defaultEndpoint+")")
	cmd.Flags().StringVar(&f.prefix, "prefix", "", "work below this `path`: the key K is stored as path/K")
	f.add(cmd.Flags())
	return f
}

// namedEndpoints returns what the flag or the environment names, which may be nothing.
func (f *clusterFlags) namedEndpoints() []string {
	if len(f.endpoints) > 0 {
		return splitList(strings.Join(f.endpoints, ","))
	}
	return splitList(os.Getenv("MUSTER_ENDPOINTS"))
}

// endpointsOrDefault is namedEndpoints, or else the member that a bare `muster serve` starts.
func (f *clusterFlags) endpointsOrDefault() []string {
	if named := f.namedEndpoints(); len(named) > 0 {
		return named
	}
	return []string{defaultEndpoint}
}

// path returns --prefix without the closing slash that people add from habit.
func (f *clusterFlags) path() string { return strings.TrimSuffix(f.prefix, "/") }

// splitList splits at commas, and drops the spaces and CRs that files bring along.
func splitList(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

// clientFlags are the flags of a command that asks the cluster something and prints the answer.
type clientFlags struct {
	*clusterFlags
	json    bool
	timeout time.Duration
}

// addClientFlags adds --endpoints, --prefix, --json, and --timeout with the given default.
func addClientFlags(cmd *cobra.Command, timeout time.Duration) *clientFlags {
	f := &clientFlags{clusterFlags: addClusterFlags(cmd)}
	cmd.Flags().BoolVar(&f.json, "json", false, "print each result as a line of JSON")
	cmd.Flags().DurationVar(&f.timeout, "timeout", timeout, "give up after this long; 0 means never")
	return f
}

// bound applies --timeout to ctx.
func (f *clientFlags) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	if f.timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, f.timeout)
}
