// Package agent offers a machine to the scheduler, and runs the tasks that it is
// assigned. It only ever dials the cluster, and listens on no port of its own.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/agent/task"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/util/machine"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The defaults of a Config.
const (
	DefaultTTL         = 15 * time.Second
	DefaultKeepFor     = 7 * 24 * time.Hour
	DefaultKeepBytes   = 100 << 30
	DefaultRestoreWait = 10 * time.Minute
)

const (
	retryPause = time.Second
	// goodbyeTimeout is how long an agent that is shutting down tries to tell the cluster.
	goodbyeTimeout = 3 * time.Second
	// outagePeriod is how often the agent checks that the cluster is reachable.
	outagePeriod = 3 * time.Second
)

// Config describes an agent.
type Config struct {
	Client *client.Client
	Name   string
	// Address is where other nodes reach this one. By default it is the source
	// address of the connection to the cluster.
	Address netip.Addr
	// GPUs are the devices on offer, as CUDA names them.
	GPUs         []string
	Labels       map[string]string
	AllowSharing bool
	// TTL is how long the cluster may go without hearing from the node before it counts as lost.
	TTL time.Duration

	// WorkDir holds the workspaces. One agent at a time can use it.
	WorkDir string
	// The workspaces of jobs that have ended are kept for KeepFor, and within KeepBytes. One that has the only
	// copy of a job's models, results or outputs is never deleted.
	KeepFor   time.Duration
	KeepBytes int64
	// RestoreWait is how long an attempt waits for unavailable checkpoints, before its job fails.
	RestoreWait time.Duration

	// Env is what jobs inherit; see Inheritable.
	Env []string
	// CredentialFiles are hidden from jobs, as are those that the environment names.
	CredentialFiles []string
	Frontends       task.Frontends
	// Registered, if set, is called whenever the node has been registered.
	Registered func()
	Logger     hclog.Logger
}

type agent struct {
	Config
	dir  *workDir
	node *pb.NodeSpec
	// attempts counts the attempts that are running, or are still making their last copy to storage.
	attempts sync.WaitGroup
	// latestLease is the lease under which reports are made, since a copy to storage may outlast a registration.
	latestLease atomic.Int64

	isolation task.Isolation
}

// Run runs an agent until ctx ends. It then stops its tasks, each with its grace
// period, and gives up its lease, so that the scheduler starts them elsewhere.
func Run(ctx context.Context, cfg Config) error {
	dir, err := openWorkDir(cfg.WorkDir)
	if err != nil {
		return err
	}
	defer dir.close()
	cfg.RestoreWait = cmp.Or(cfg.RestoreWait, DefaultRestoreWait)
	a := &agent{Config: cfg, dir: dir}
	ctx, cancel := context.WithCancel(ctx)
	var background sync.WaitGroup
	defer func() {
		cancel()
		background.Wait()
		a.attempts.Wait()
	}()
	background.Go(func() { a.logOutages(ctx) })
	serveFiles := sync.OnceFunc(func() { background.Go(func() { a.serveFiles(ctx) }) })

	err = a.prepare(ctx)
	for first := true; err == nil && ctx.Err() == nil; first = false {
		var s *session
		if s, err = a.register(ctx); err == nil {
			serveFiles()
			s.run(ctx)
		} else if !first && !errors.Is(err, client.ErrConflict) || isTransient(err) {
			a.Logger.Warn("could not register the node; trying again", "error", err)
			err = nil
			wake.After(ctx, retryPause)
		}
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// isTransient reports whether a retry may succeed without a change to the agent's configuration.
func isTransient(err error) bool {
	switch pb.AsError(err).GetCode() {
	case pb.Code_CODE_SESSION_EXPIRED, pb.Code_CODE_RESULT_LOST, pb.Code_CODE_LEASE_NOT_FOUND, pb.Code_CODE_NO_SPACE,
		pb.Code_CODE_TOO_MANY:
		return true
	default:
		return false
	}
}

// prepare kills the processes that an earlier agent left, since registering tells the cluster that none is left.
func (a *agent) prepare(ctx context.Context) error {
	if err := machine.HideFromJobs(); err != nil {
		return err
	}
	slow := time.AfterFunc(outagePeriod, func() {
		a.Logger.Warn("waiting for the killed processes of an earlier agent's jobs to exit")
	})
	strays, err := ranks.KillStrays(ctx, a.dir.markSetting())
	slow.Stop()
	if err != nil {
		return fmt.Errorf("end the processes of an earlier agent's jobs: %w", err)
	}
	if strays > 0 {
		a.Logger.Warn("killed what an earlier agent's jobs left running", "processes", strays)
	}
	a.dir.removeScratch()
	if a.isolation, err = chooseIsolation(a.dir.path, a.CredentialFiles, a.Env, a.Logger); err != nil {
		return err
	}

	if !a.Address.IsValid() {
		if a.Address, err = a.Client.LocalAddr(ctx); err != nil {
			return err
		}
	}
	memory, err := machine.MemoryBytes()
	a.node = &pb.NodeSpec{
		Name: a.Name, Address: a.Address.Unmap().String(), AgentId: a.dir.id, Labels: a.Labels,
		Gpus: uint32(len(a.GPUs)), GpuModel: machine.GPUModel(ctx), AllowSharing: a.AllowSharing,
		Cpus: uint32(runtime.NumCPU()), MemoryBytes: int64(memory),
	}
	return err
}

func (a *agent) serveFiles(ctx context.Context) {
	for ok, logged := true, ""; ok; ok = wake.After(ctx, retryPause) {
		err := agentcalls.ServeFiles(ctx, a.Client, a.Name, a.dir.answer)
		if ctx.Err() == nil && fmt.Sprint(err) != logged {
			logged = fmt.Sprint(err)
			a.Logger.Warn("could not serve the jobs' logs and outputs; trying again", "error", err)
		}
	}
}

func (a *agent) logOutages(ctx context.Context) {
	for logged := false; wake.After(ctx, outagePeriod); {
		trouble := a.Client.Trouble()
		if trouble != nil && !logged {
			a.Logger.Warn("the cluster is out of reach; jobs keep running", "error", trouble)
		} else if trouble == nil && logged {
			a.Logger.Info("the cluster is back")
		}
		logged = trouble != nil
	}
}
