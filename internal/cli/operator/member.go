package operator

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/lists"
	"github.com/muster/muster/internal/util/safetext"
	pb "github.com/muster/muster/proto/muster/v1"
)

// changeTimeout leaves time for a leadership transfer.
const changeTimeout = 15 * time.Second

func NewMemberCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:     "member",
		Short:   "List and change the members, while the cluster serves",
		Example: "  muster member remove c\n  muster member add d --peer-urls http://10.0.0.4:2380",
	}, newMemberListCommand(), newMemberAddCommand(), newMemberPromoteCommand(), newMemberRemoveCommand(),
		newMemberUpdateCommand())
}

func newMemberListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List the members that the cluster has agreed on",
		Long:    "List the members that the cluster has agreed on. This needs a quorum; 'muster status' does not.",
		Example: "  muster member list",
	}
	flags := clikit.AddClientFlags(cmd, changeTimeout)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) error {
		list, err := c.Members(ctx)
		if err != nil {
			return err
		}
		members := membersJSONOf(list.GetMembers(), list.GetLeaderId())
		return clikit.PrintList(cmd, members, memberRows(members), "")
	})
	return cmd
}

func newMemberAddCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "add NAME --peer-urls URL",
		Short: "Add a member, and print the flags to start it with",
		Long: `Add a member, and print the flags to start it with, on an empty data directory.

It begins as a learner, which counts in no majority, so a mistake here cannot stop
the cluster. Once it has caught up it becomes a voter, unless --learner was given.`,
		Example: "  muster member add d --peer-urls http://10.0.0.4:2380",
	}
	flags := clikit.AddClientFlags(cmd, changeTimeout)
	peerURLs := addPeerURLsFlag(cmd)
	learner := cmd.Flags().Bool("learner", false, "stay a learner until 'muster member promote'")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		if args[0] == "" {
			return cmdtree.Usagef(cmd, "the name is empty")
		}
		add := c.AddMember
		if *learner {
			add = c.AddLearner
		}
		id, list, err := add(ctx, args[0], peerURLs()...)
		if err != nil {
			return err
		}
		// Members speak TLS to all their peers or to none, whatever scheme was recorded.
		scheme, _, _ := strings.Cut(peerURLs()[0], "://")
		var initial []string
		for _, member := range list.GetMembers() {
			for _, url := range member.GetPeerUrls() {
				_, address, _ := strings.Cut(url, "://")
				initial = append(initial, clikit.MemberName(member)+"="+scheme+"://"+address)
			}
		}
		if clikit.WantsJSON(cmd) {
			return clikit.PrintJSON(cmd, struct {
				memberJSON
				InitialCluster string `json:"initial_cluster"`
			}{memberJSONOf(ops.FindMember(list.GetMembers(), id), 0), strings.Join(initial, ",")})
		}
		clikit.Notef(cmd,
			"added %s (%016x). On an empty data directory, give its 'muster serve' these flags:", args[0], id)
		return clikit.PrintLine(cmd, "--name %s --initial-cluster %s --initial-cluster-state existing",
			safetext.Cell(args[0]), safetext.Cell(strings.Join(initial, ",")))
	})
	return cmd
}

func addPeerURLsFlag(cmd *cobra.Command) func() []string {
	urls := cmd.Flags().StringSlice("peer-urls", nil, "where the other members reach it, as comma-separated `urls`")
	cmdtree.Require(cmd, func([]string) bool { return len(serverflags.SplitList(strings.Join(*urls, ","))) > 0 },
		"--peer-urls is missing")
	return func() []string { return serverflags.SplitList(strings.Join(*urls, ",")) }
}

func newMemberPromoteCommand() *cobra.Command {
	return runMemberChange("promoted", (*client.Client).PromoteMember, &cobra.Command{
		Use:     "promote NAME|ID",
		Short:   "Make a learner a voter",
		Long:    "Make a learner a voter. Exit with 1 if it has not caught up, and with 0 if it already votes.",
		Example: "  muster member promote d",
	})
}

func newMemberRemoveCommand() *cobra.Command {
	return runMemberChange("removed", (*client.Client).RemoveMember, &cobra.Command{
		Use:   "remove NAME|ID",
		Short: "Remove a member permanently",
		Long: `Remove a member permanently. It stops by itself; a leader transfers its leadership first.
Exit with 1 if too few of the others are up to keep a quorum.`,
		Example: "  muster member remove c",
	})
}

func newMemberUpdateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "update NAME|ID --peer-urls URL",
		Short:   "Change a member's peer URLs",
		Long:    "Change a member's peer URLs. Then restart it with --listen-peer-urls to match.",
		Example: "  muster member update c --peer-urls http://10.0.1.3:2380",
	}
	peerURLs := addPeerURLsFlag(cmd)
	return runMemberChange("updated", func(c *client.Client, ctx context.Context, id uint64) (*pb.MemberList, error) {
		return c.UpdateMember(ctx, id, peerURLs()...)
	}, cmd)
}

// runMemberChange makes cmd apply change to the member that its argument names.
func runMemberChange(
	done string, change func(*client.Client, context.Context, uint64) (*pb.MemberList, error), cmd *cobra.Command,
) *cobra.Command {
	flags := clikit.AddClientFlags(cmd, changeTimeout, clikit.MemberNames)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		list, err := c.Members(ctx)
		if err != nil {
			return err
		}
		member, err := findMember(list.GetMembers(), args[0])
		if err != nil {
			return err
		}
		if list, err = change(c, ctx, member.GetId()); err != nil {
			return err
		}
		if member = cmp.Or(ops.FindMember(list.GetMembers(), member.GetId()), member); clikit.WantsJSON(cmd) {
			return clikit.PrintJSON(cmd, memberJSONOf(member, list.GetLeaderId()))
		}
		clikit.Notef(cmd, "%s %s (%016x)", done, clikit.MemberName(member), member.GetId())
		return nil
	})
	return cmd
}

// findMember prefers a name, since "c" is an id too.
func findMember(members []*pb.Member, nameOrID string) (*pb.Member, error) {
	names := lists.Map(members, clikit.MemberName)
	if i := slices.Index(names, nameOrID); i >= 0 {
		return members[i], nil
	}
	id, _ := strconv.ParseUint(nameOrID, 16, 64)
	if member := ops.FindMember(members, id); member != nil {
		return member, nil
	}
	return nil,
		clikit.ExitErrorf(clikit.ExitNo, "the cluster has no member %q, only %s", nameOrID, strings.Join(names, ", "))
}

type memberJSON struct {
	Name           string   `json:"name"`
	ID             string   `json:"id"`
	Leader         bool     `json:"leader"`
	Learner        bool     `json:"learner"`
	PromotesItself bool     `json:"promotes_itself"`
	Started        bool     `json:"started"`
	Reachable      bool     `json:"reachable"`
	ClientURLs     []string `json:"client_urls"`
	PeerURLs       []string `json:"peer_urls"`
}

func memberJSONOf(member *pb.Member, leader uint64) memberJSON {
	return memberJSON{
		Name: member.GetName(), ID: fmt.Sprintf("%016x", member.GetId()),
		Leader: member.GetId() == leader, Learner: member.GetLearner(), PromotesItself: member.GetPromotesItself(),
		Started: member.GetStarted(), Reachable: member.GetReachable(),
		ClientURLs: append([]string{}, member.GetClientUrls()...),
		PeerURLs:   append([]string{}, member.GetPeerUrls()...),
	}
}

func membersJSONOf(members []*pb.Member, leader uint64) []memberJSON {
	return lists.Map(members, func(member *pb.Member) memberJSON { return memberJSONOf(member, leader) })
}

func (m memberJSON) state() string {
	switch {
	case !m.Reachable && m.Learner && !m.Started:
		return "unstarted"
	case !m.Reachable:
		return "unreachable"
	case m.PromotesItself:
		return "joining"
	case m.Learner:
		return "learner"
	case m.Leader:
		return "leader"
	default:
		return "follower"
	}
}

func memberRows(members []memberJSON) [][]string {
	rows := [][]string{{"MEMBER", "ID", "STATE", "CLIENT URLS", "PEER URLS"}}
	for _, m := range members {
		rows = append(rows, []string{
			cmp.Or(m.Name, "-"), m.ID, m.state(), cmp.Or(strings.Join(m.ClientURLs, ","), "-"),
			strings.Join(m.PeerURLs, ","),
		})
	}
	return rows
}
