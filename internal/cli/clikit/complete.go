package clikit

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/launch/runview"
	"github.com/muster/muster/internal/registry/trial"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// completionWait is how long a press of Tab may take, as it does when there is no cluster.
	completionWait  = time.Second
	mostCompletions = 1000
	maxNameBytes    = 256
)

// safeName matches names without characters that are special to a shell, a terminal or the flag parser. Only these are
// offered, because other users choose the names and completion scripts pass the command line to eval.
var safeName = regexp.MustCompile(`^[\pL\pN_./][\pL\pN_./@+:,=-]*$`)

// NameSource returns names from the cluster. They may include ones that do not begin
// with typed. It reports no error, and returns what it found before the timeout.
type NameSource func(ctx context.Context, c *client.Client, typed string) []string

// Complete offers source's names, from the cluster that the flags typed so far name.
func (f *ClusterFlags) Complete(source NameSource) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		directive := cobra.ShellCompDirectiveNoFileComp
		f.neverAsk = true
		c, err := f.Connect()
		if err != nil {
			return nil, directive
		}
		defer c.Close()
		ctx, cancel := context.WithTimeout(cmd.Context(), completionWait)
		defer cancel()
		names := slices.DeleteFunc(source(ctx, c, typed), func(name string) bool {
			return !strings.HasPrefix(name, typed) || len(name) > maxNameBytes || !safeName.MatchString(name)
		})
		if slices.ContainsFunc(names, func(name string) bool { return strings.HasSuffix(name, "/") }) {
			directive |= cobra.ShellCompDirectiveNoSpace
		}
		return lists.First(names, mostCompletions), directive
	}
}

// KeyNames goes one segment at a time, as a shell does with files: "a/" stands for all the keys below it.
func KeyNames(ctx context.Context, c *client.Client, typed string) (names []string) {
	query := client.ListOptions{
		Below: typed[:max(strings.LastIndex(typed, "/"), 0)], From: typed, KeysOnly: true, PageSize: 100,
	}
	for len(names) < mostCompletions {
		page, _ := c.ListPage(ctx, query)
		for _, kv := range page.KVs {
			rest, matches := strings.CutPrefix(kv.Key, typed)
			if !matches {
				return names
			}
			name := typed + strings.SplitAfterN(rest, "/", 2)[0]
			if query.From = name + "\x00"; strings.Contains(rest, "/") {
				query.From = string(keyrange.End([]byte(name)))
			}
			if len(names) == 0 || names[len(names)-1] != name {
				names = append(names, name)
			}
		}
		if page.Next == nil {
			break
		}
	}
	return names
}

func KeyPaths(ctx context.Context, c *client.Client, typed string) []string {
	return slices.DeleteFunc(KeyNames(ctx, c, typed), func(name string) bool { return !strings.HasSuffix(name, "/") })
}

func JobIDs(ctx context.Context, c *client.Client, _ string) []string {
	return listJobIDs(ctx, c, &pb.ListJobs{})
}

func UnfinishedJobIDs(ctx context.Context, c *client.Client, _ string) []string {
	filter := &pb.ListJobs{}
	for state := pb.JobState_JOB_STATE_QUEUED; !state.Final(); state++ {
		filter.States = append(filter.States, state)
	}
	return listJobIDs(ctx, c, filter)
}

func listJobIDs(ctx context.Context, c *client.Client, filter *pb.ListJobs) (ids []string) {
	for job, err := range c.Jobs(ctx, filter) {
		if err == nil {
			ids = append(ids, job.GetSpec().GetId())
		}
	}
	slices.Reverse(ids) // the newest are the ones to keep
	return ids
}

func RunIDs(ctx context.Context, c *client.Client, _ string) (ids []string) {
	runs, _, _ := runview.List(ctx, c, mostCompletions)
	for _, run := range runs {
		if run.Prefix == c.Prefix() { // the others need another --prefix
			ids = append(ids, run.ID)
		}
	}
	return ids
}

func TrialNames(ctx context.Context, c *client.Client, typed string) []string {
	const mostKeysRead = 20_000
	names, _, _ := trial.Search(ctx, c, typed[:max(strings.LastIndex(typed, "/"), 0)], mostKeysRead)
	return lists.Map(names, func(name trial.Name) string { return string(name) })
}

func NodeNames(ctx context.Context, c *client.Client, _ string) []string {
	nodes, _ := c.Nodes(ctx)
	return lists.Map(nodes, func(use *pb.NodeUse) string { return use.GetNode().GetSpec().GetName() })
}

func TeamNames(ctx context.Context, c *client.Client, _ string) []string {
	teams, _ := c.Teams(ctx)
	return lists.Map(teams, (*pb.Team).GetName)
}

func MemberNames(ctx context.Context, c *client.Client, _ string) []string {
	list, _ := c.Members(ctx)
	return lists.Map(list.GetMembers(), MemberName)
}

func UserNames(ctx context.Context, c *client.Client, _ string) []string {
	users, _ := c.Users(ctx)
	return lists.Map(users, (*pb.User).GetName)
}

func RoleNames(ctx context.Context, c *client.Client, _ string) []string {
	roles, _ := c.Roles(ctx)
	return lists.Map(roles, (*pb.Role).GetName)
}
