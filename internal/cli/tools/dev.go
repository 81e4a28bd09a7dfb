// Package tools has the commands for trying and testing a cluster: dev, chaos and bench.
package tools

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/jobs"
	"github.com/muster/muster/internal/cli/operator"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/jobs/agent"
	"github.com/muster/muster/internal/tools/devcluster"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/interrupt"
	"github.com/muster/muster/internal/util/memlimit"
	"github.com/muster/muster/internal/util/safetext"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// devAgentUser names both a user and its role.
const devAgentUser = "dev-agent"

const devWelcome = `A cluster of three is running. Ctrl-C stops it, and deletes its data.
In another terminal, try:

  export MUSTER_ENDPOINTS=%[2]s
  %[1]s status
  %[1]s set greeting hello
  %[1]s get greeting
  %[1]s add visitors 1
  %[1]s watch
  curl http://%[3]s/health

The dashboard is at http://%[3]s/ui/
`

const devAgentNotice = "Its agent runs jobs as you; --no-agent leaves it out."

func NewDevCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a throwaway cluster of three on this machine",
		Long: `Run three members and an agent on loopback until Ctrl-C, with their data in a
temporary directory. Each member is a process, and one that you kill starts again.

The agent runs jobs as you, so the members refuse this machine's other users.`,
		Example: `  muster dev
  muster dev --no-agent   # the store alone, which runs no jobs
  muster dev --gpus 4     # for jobs that ask for GPUs, even if there are none
  muster dev --port 0 --leader-pid-file other.pid   # beside another one
  kill -9 "$(cat muster-leader.pid)"   # in another terminal`,
		Args: cmdtree.Args(0, 0),
	}
	cmd.AddCommand(newDevMemberCommand())
	port := cmd.Flags().Uint16("port", 2379, "the first of six `port`s in a row; 0 takes any free ones")
	gpus := cmd.Flags().Int("gpus", 0, "how many GPUs the agent offers (default: this machine's)")
	noAgent := cmd.Flags().Bool("no-agent", false, "run no agent, and so no jobs")
	cmdtree.Exclusive(cmd, "no-agent", "gpus")
	pidFile := cmd.Flags().String("leader-pid-file", "muster-leader.pid",
		"keep the leader's process id in this `file`; empty for none")
	level := serverflags.AddLogLevel(cmd, hclog.Off)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		ctx, stop := interrupt.Context(cmd.Context())
		defer stop()
		// Closing the terminal must leave no data, and no file that names a dead process.
		if !signal.Ignored(syscall.SIGHUP) { // or nohup would be undone
			ctx, stop = signal.NotifyContext(ctx, syscall.SIGHUP)
			defer stop()
		}
		if problem := cmp.Or(clikit.Within("--gpus", *gpus, 0, checks.MaxNodeGPUs),
			clikit.Within("--port", int(*port), 0, devcluster.MaxFirstPort)); problem != "" {
			return cmdtree.Usagef(cmd, "%s", problem)
		}
		clikit.NoteOtherUsers(clikit.Notifier(cmd))
		var offered []string
		if !*noAgent {
			if offered, err = jobs.OfferedGPUs(ctx, cmd, *gpus); err != nil {
				return err
			}
		}
		program, err := os.Executable()
		if err != nil {
			return err
		}
		dir, err := os.MkdirTemp("", "muster-dev-")
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
		// The three members share the machine with each other, and with the agent and its jobs.
		memory := strconv.FormatInt(max(memlimit.Available()/4, serverflags.MinMemoryBytes), 10)
		cluster, err := devcluster.New(ctx, devcluster.Config{
			Command: []string{program, "dev", "member", "--log-level", level.String(), "--memory-limit", memory},
			Dir:     dir, FirstPort: int(*port),
			Log: cmd.ErrOrStderr(), Notef: func(format string, args ...any) { clikit.Notef(cmd, format, args...) },
		})
		if err != nil {
			return cmdtree.Usagef(cmd, "%w with --port", err)
		}
		defer cluster.Close()
		devAgent := &agent.Config{
			Name: "dev", GPUs: offered, AllowSharing: true, TTL: agent.DefaultTTL, WorkDir: filepath.Join(dir, "agent"),
			KeepFor: agent.DefaultKeepFor, KeepBytes: agent.DefaultKeepBytes, Logger: level.Logger(cmd).Named("agent"),
		}
		devAgent.Frontends = jobs.Frontends(devAgent.Logger)
		if *noAgent {
			devAgent = nil
		}
		if err := runDevCluster(ctx, cmd, cluster, devAgent, *pidFile); err != nil {
			return clikit.WithStatus(clikit.ExitNo, err)
		}
		return nil
	}
	return cmd
}

// newDevMemberCommand is "muster serve" on inherited sockets, for as long as its standard input is open.
func newDevMemberCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "member", Short: "Run one of the members of 'muster dev'", Hidden: true, Args: cmdtree.Args(0, 0),
	}
	flags := serverflags.AddMember(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, stop := context.WithCancel(cmd.Context())
		go func() {
			defer stop()
			_, _ = io.Copy(io.Discard, cmd.InOrStdin())
		}()
		cmd.SetContext(ctx)
		cfg, closeLog, err := flags.Settle(cmd)
		if err != nil {
			return err
		}
		defer closeLog()
		clients, peers, err := devcluster.InheritedSockets()
		if err != nil {
			return err
		}
		cfg.ListenClients, cfg.ClientListeners = nil, []net.Listener{clients}
		cfg.ListenPeers, cfg.Server.PeerListeners = nil, []net.Listener{peers}
		cfg.Server.Logger = cfg.Server.Logger.Named(cfg.Server.Name)
		return operator.ServeMember(cmd, cfg)
	}
	return cmd
}

// runDevCluster runs no agent if devAgent is nil.
func runDevCluster(
	ctx context.Context, cmd *cobra.Command, cluster *devcluster.Cluster, devAgent *agent.Config, pidFile string,
) error {
	endpoints := cluster.Endpoints()
	welcome := devWelcome
	login := client.Config{Endpoints: endpoints}
	if devAgent != nil {
		login.User, login.Password = devAgentUser, rand.Text()
		welcome += devAgentNotice + "\n"
	}
	store, err := client.New(login)
	if err != nil {
		return err
	}
	defer store.Close()

	// The members outlast the agent, which reports to them as it stops its jobs.
	membersCtx, stopMembers := context.WithCancel(context.WithoutCancel(ctx))
	running, ctx := errgroup.WithContext(ctx)
	running.Go(func() error { return cluster.Run(membersCtx) })
	agentReady := wake.NewSignal()
	running.Go(func() error {
		defer stopMembers()
		if devAgent == nil {
			agentReady.Raise()
			<-ctx.Done()
			return nil
		}
		if err := addAgentUser(ctx, store, login.Password); ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		devAgent.Client = store
		devAgent.Env = jobs.JobEnvironment(endpoints, nil)
		devAgent.Registered = agentReady.Raise
		return agent.Run(ctx, *devAgent)
	})
	running.Go(func() error {
		if !agentReady.Wait(ctx) || cluster.WaitHealthy(ctx, cluster.Members...) != nil {
			return nil
		}
		if err := clikit.PrintLine(cmd, welcome, programName(), strings.Join(endpoints, ","),
			endpoints[0]); err != nil {
			return err
		}
		cluster.FollowLeader(ctx, store, pidFile)
		return nil
	})
	return running.Wait()
}

// addAgentUser lets the agent keep its node when access control is turned on.
func addAgentUser(ctx context.Context, c *client.Client, password string) error {
	return cmp.Or(
		c.AddUser(ctx, devAgentUser, password), c.AddRole(ctx, devAgentUser),
		c.GrantRole(ctx, devAgentUser, devAgentUser),
		c.GrantPermission(ctx, devAgentUser, &pb.Permission{Kind: pb.Permission_KIND_AGENT}),
	)
}

// programName is how to start this program again.
func programName() string {
	if strings.Contains(os.Args[0], "go-build") {
		return "go run ./cmd/muster"
	}
	return safetext.Cell(os.Args[0])
}
