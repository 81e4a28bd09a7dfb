package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/agent"
	"github.com/muster/muster/internal/member"
	"github.com/muster/muster/internal/plumbing/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	devMembers = 3
	// devAgentUser names both a user and its role.
	devAgentUser = "dev-agent"
)

const devWelcome = `A cluster of three is running. Ctrl-C stops it, and deletes its data.
In another terminal, try:

  export MUSTER_ENDPOINTS=%[2]s
  %[1]s status
  %[1]s set greeting hello
  %[1]s get greeting
  %[1]s add visitors 1
  %[1]s watch
  %[1]s node list
  curl http://%[3]s/health

The dashboard is at http://%[3]s/ui/
`

func newDevCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a throwaway cluster of three on this machine",
		Long:  "Run three members and an agent on loopback until Ctrl-C, with their data in a temporary directory.",
		Example: `  muster dev
  muster dev --gpus 4   # for jobs that ask for GPUs, even if there are none
  muster dev --port 0   # beside another cluster`,
		Args: argsBetween(0, 0),
	}
	port := cmd.Flags().Uint16("port", 2379, "the first of six `port`s in a row; 0 takes any free ones")
	gpus := cmd.Flags().Int("gpus", 0, "how many GPUs the agent offers (default: this machine's)")
	level := addLogLevelFlag(cmd, hclog.Off)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		ctx, stop := signalContext(cmd)
		defer stop()
		if problem := within("--gpus", *gpus, 0, maxNodeGPUs); problem != "" {
			return usageErrorf(cmd, "%s", problem)
		}
		offered, err := offeredGPUs(ctx, cmd, *gpus)
		if err != nil {
			return err
		}
		dir, err := os.MkdirTemp("", "muster-dev-")
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
		configs, err := member.Loopback(ctx, devMembers, int(*port), dir)
		if err != nil {
			return usageErrorf(cmd, "%w with --port", err)
		}
		log := level.logger(cmd)
		for i := range configs {
			configs[i].Server.Logger = log.Named(configs[i].Server.Name)
		}
		members, err := member.StartAll(ctx, configs)
		if err != nil {
			return err
		}
		devAgent := agent.Config{
			Name: "dev", GPUs: offered, AllowSharing: true, TTL: agent.DefaultTTL, WorkDir: filepath.Join(dir, "agent"),
			KeepFor: agent.DefaultKeepFor, KeepBytes: agent.DefaultKeepBytes, Logger: log.Named("agent"),
		}
		if err := errors.Join(runDevCluster(ctx, cmd, members, devAgent), member.CloseAll(members)); err != nil {
			return exitError{err, exitNo}
		}
		return nil
	}
	return cmd
}

func runDevCluster(ctx context.Context, cmd *cobra.Command, members []*member.Member, devAgent agent.Config) (err error) {
	running, ctx := errgroup.WithContext(ctx)
	var endpoints []string
	for _, m := range members {
		endpoints = append(endpoints, m.Endpoints()...)
	}
	password := rand.Text()
	if devAgent.Client, err = client.New(client.Config{Endpoints: endpoints, User: devAgentUser, Password: password}); err != nil {
		return err
	}
	defer devAgent.Client.Close()
	for _, m := range members {
		running.Go(func() error { return m.Wait(ctx) })
	}
	var registered atomic.Bool
	devAgent.Env, devAgent.Registered = jobEnvironment(endpoints, nil), func() { registered.Store(true) }
	running.Go(func() error {
		if err := addAgentUser(ctx, devAgent.Client, password); ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		return agent.Run(ctx, devAgent)
	})
	running.Go(func() error {
		for !registered.Load() || slices.ContainsFunc(members, func(m *member.Member) bool { return m.Trouble() != "" }) {
			if !wake.After(ctx, 20*time.Millisecond) {
				return nil
			}
		}
		return printLine(cmd, devWelcome, programName(), strings.Join(endpoints, ","), endpoints[0])
	})
	return running.Wait()
}

// addAgentUser lets the agent keep its node when access control is turned on.
func addAgentUser(ctx context.Context, c *client.Client, password string) error {
	return cmp.Or(
		c.AddUser(ctx, devAgentUser, password), c.AddRole(ctx, devAgentUser), c.GrantRole(ctx, devAgentUser, devAgentUser),
		c.GrantPermission(ctx, devAgentUser, &pb.Permission{Kind: pb.Permission_KIND_AGENT}),
	)
}

// programName is how to start this program again.
func programName() string {
	if strings.Contains(os.Args[0], "go-build") {
		return "go run ./cmd/muster"
	}
	return printable(os.Args[0])
}
