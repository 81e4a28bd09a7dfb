package launch

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/util/wake"
)

// SidecarProtocol numbers the messages below. The Python package names the one it speaks.
const SidecarProtocol = 2

// SidecarEvent is a line to the supervisor, with one field set. A Round is
// followed by Ended unless the supervisor has moved on, and Result is the last.
type SidecarEvent struct {
	Round *sidecarRound `json:"round,omitempty"`
	Ended bool          `json:"ended,omitempty"`
	// Stopped answers a Stop.
	Stopped bool           `json:"stopped,omitempty"`
	Result  *SidecarResult `json:"result,omitempty"`
}

// SidecarResult is how "muster run" would have ended.
type SidecarResult struct {
	Status  int    `json:"status"`
	Message string `json:"message"`
}

type sidecarRound struct {
	NodeRank  uint32 `json:"node_rank"`
	Nodes     uint32 `json:"nodes"`
	FirstRank uint32 `json:"first_rank"`
	WorldSize uint32 `json:"world_size"`
	StoreHost string `json:"store_host"`
	StorePort int    `json:"store_port"`
	// Restarts have been spent, of MaxRestarts.
	Restarts    uint32 `json:"restarts"`
	MaxRestarts int    `json:"max_restarts"`
	// Env is what each rank is to have on top of the supervisor's environment.
	Env []map[string]string `json:"env"`
}

// sidecarRequest is a line from the supervisor, with one field set.
type sidecarRequest struct {
	// Ranks is sent once they have started, and again whenever it changes.
	Ranks []sidecarRank `json:"ranks"`
	// Stop has the sidecar stop the ranks, as "muster run" would.
	Stop *sidecarStop `json:"stop"`
	// Signal is a stop signal that the supervisor has received. It can change the ranks' grace period.
	Signal syscall.Signal `json:"signal"`
	// Next says that the ranks are gone, and asks for the next Round or the Result.
	Next bool `json:"next"`
	// Leave is like the end of the requests, except that a Signal may still follow.
	Leave bool `json:"leave"`
}

type sidecarRank struct {
	PID       int    `json:"pid"`
	LastLines string `json:"last_lines"`
	// ExitCode is nil while the rank runs, and negative if a signal killed the rank.
	ExitCode *int `json:"exit_code"`
	// The times are in microseconds since 1970.
	ExitedAt int64 `json:"exited_at"`
	StderrAt int64 `json:"stderr_at"`
}

func (r sidecarRank) failed() bool { return r.ExitCode != nil && *r.ExitCode != 0 }

type sidecarStop struct {
	Signal syscall.Signal `json:"signal"`
	// PIDs has a zero for a rank that exited so long ago that its id may be another's.
	PIDs []int `json:"pids"`
}

// Sidecar is a node whose ranks this process's parent runs, as torchrun does.
// The two exchange lines of JSON.
type Sidecar struct {
	Node membership.Config
	// Env has NAME=value settings for every rank.
	Env      []string
	Grace    Grace
	Requests io.Reader
	Events   *json.Encoder

	signals *signals
	// signalled is set before a later Stop is served. The contexts of signals end asynchronously.
	signalled    atomic.Bool
	ranksChanged wake.Signal

	mu    sync.Mutex
	ranks []sidecarRank // of the round under way
}

var errSupervisorGone = errors.New("the launcher has gone")

// Run takes part in the job, and returns its result as the function Run does. If
// Requests end first, it kills the ranks that are left, and leaves the run.
func (s *Sidecar) Run(ctx context.Context) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	// The buffer lets listen go on reading Ranks while a Stop waits for the verdict.
	requests := make(chan sidecarRequest, 8)
	received := make(chan os.Signal, 8)
	s.signals = relaySignals(context.WithoutCancel(ctx), received, s.Grace)
	defer s.signals.close()
	s.ranksChanged = wake.NewSignal()
	go func() { stop(s.listen(ctx, stop, requests, received)) }()

	node := membership.New(s.Node)
	defer s.signals.leave(node)
	defer s.killRanks() // before leaving, which lets the next round start

	for {
		round, err := node.Next(ctx)
		if round != nil {
			err = s.follow(ctx, round, requests)
		}
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case round == nil || err != nil:
			return err
		}
	}
}

// listen reads the requests. It acts at once on those that must not wait for a Stop or a verdict.
func (s *Sidecar) listen(
	ctx context.Context, stop context.CancelCauseFunc, requests chan<- sidecarRequest, received chan<- os.Signal,
) error {
	for lines := json.NewDecoder(s.Requests); ; {
		var request sidecarRequest
		switch err := lines.Decode(&request); {
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
			return errSupervisorGone
		case err != nil:
			return fmt.Errorf("read the launcher's request: %w", err)
		case request.Ranks != nil && len(request.Ranks) != s.Node.Ranks:
			return fmt.Errorf("the launcher describes %d ranks, but joined with %d", len(request.Ranks), s.Node.Ranks)
		case request.Ranks != nil:
			s.swapRanks(request.Ranks)
			s.ranksChanged.Raise()
		case request.Signal != 0:
			s.signalled.Store(true)
			select {
			case received <- request.Signal:
			default:
			}
		case request.Leave:
			stop(errSupervisorGone)
		default:
			select {
			case requests <- request:
			case <-ctx.Done():
			}
		}
	}
}

// follow serves one round, until the supervisor asks for the next.
func (s *Sidecar) follow(ctx context.Context, round *membership.Round, requests <-chan sidecarRequest) error {
	detector := sync.OnceValue(ranks.NewBroadcastDetector)
	defer func() { detector().Close() }()
	err := s.Events.Encode(SidecarEvent{Round: s.describe(round)})
	watch := sync.OnceFunc(func() {
		detector()
		round.WatchProgress(s.inspect)
	})
	judge := sync.OnceFunc(func() { s.judge(round) })
	for ended := round.Ended(); err == nil; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ended:
			ended = nil
			err = s.Events.Encode(SidecarEvent{Ended: true})
		case <-s.ranksChanged:
			if s.latestRanks() != nil {
				watch()
			}
			if s.ranksDone() {
				judge()
			}
		case request := <-requests:
			switch {
			case request.Next:
				if s.ranksDone() { // this request may have overtaken ranksChanged
					judge()
				}
				s.swapRanks(nil)
				return nil
			case request.Stop != nil:
				judge() // first, since stopping the ranks makes healthy ones fail too
				err = s.stopRanks(ctx, round, request.Stop, detector())
			}
		}
	}
	return err
}

// ranksDone reports whether a rank has failed, or all have succeeded.
func (s *Sidecar) ranksDone() bool {
	latest := s.latestRanks()
	return slices.ContainsFunc(latest, sidecarRank.failed) || allSucceeded(latest)
}

func allSucceeded(described []sidecarRank) bool {
	unsuccessful := func(r sidecarRank) bool { return r.ExitCode == nil || r.failed() }
	return described != nil && !slices.ContainsFunc(described, unsuccessful)
}

// judge tells the round what the ranks did, by the rules of "muster run".
func (s *Sidecar) judge(round *membership.Round) {
	switch latest := s.latestRanks(); {
	case s.signalled.Load():
		round.Fail() // with no failure: the node is leaving
	case allSucceeded(latest):
		round.Succeed()
	default:
		round.Fail(ranks.FindFailures(len(latest), func(i int) ranks.State {
			rank := s.latestRanks()[i]
			state := ranks.State{StderrAt: time.UnixMicro(rank.StderrAt), LastLines: rank.LastLines}
			if rank.ExitCode != nil {
				state.Exit = ranks.Exited(*rank.ExitCode, time.UnixMicro(rank.ExitedAt))
			}
			return state
		})...)
	}
}

// stopRanks kills them at once if the supervisor goes away meanwhile.
func (s *Sidecar) stopRanks(
	ctx context.Context, round *membership.Round, stop *sidecarStop, detector *ranks.BroadcastDetector,
) error {
	defer round.KeepStore()()
	grace, cancel := s.signals.grace(round)
	defer cancel()
	grace, release := wake.Either(grace, ctx)
	defer release()
	const flag = "--shutdown-timeout"
	workers := ranks.NewExternal(stop.PIDs)
	go s.signals.explainWait(grace, workers.Running, round.Rank(0), flag, s.Node.Notify)
	killed, err := workers.Stop(grace, stop.Signal, s.signalled.Load(), detector)
	report := s.signals.describeKill(killed, round.Rank(0), flag, workers.Unsignalled())
	if report != "" && ctx.Err() == nil {
		s.Node.Notify(report)
	}
	return cmp.Or(err, s.Events.Encode(SidecarEvent{Stopped: true}))
}

func (s *Sidecar) describe(round *membership.Round) *sidecarRound {
	defaults := slices.DeleteFunc(round.DefaultEnv(), func(setting string) bool {
		name, _, _ := strings.Cut(setting, "=")
		_, inherited := os.LookupEnv(name)
		return inherited
	})
	envs := make([]map[string]string, s.Node.Ranks)
	for i := range envs {
		envs[i] = map[string]string{}
		for _, setting := range slices.Concat(defaults, s.Env, round.Env(i)) {
			name, value, _ := strings.Cut(setting, "=")
			envs[i][name] = value
		}
	}
	return &sidecarRound{
		NodeRank: round.GetNodeRank(), Nodes: round.GetNodes(),
		FirstRank: round.GetFirstRank(), WorldSize: round.GetWorldSize(),
		StoreHost: round.StoreHost, StorePort: round.StorePort,
		Restarts: round.GetRestarts(), MaxRestarts: s.Node.MaxRestarts, Env: envs,
	}
}

func (s *Sidecar) swapRanks(latest []sidecarRank) (previous []sidecarRank) {
	s.mu.Lock()
	defer s.mu.Unlock()
	previous, s.ranks = s.ranks, latest
	return previous
}

func (s *Sidecar) latestRanks() []sidecarRank {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ranks
}

func (s *Sidecar) inspect(localRank int) (exited, frozen bool, lastLines string) {
	latest := s.latestRanks()
	if latest == nil || latest[localRank].ExitCode != nil {
		return true, false, ""
	}
	return false, ranks.Frozen(os.Getppid(), latest[localRank].PID), latest[localRank].LastLines
}

// killRanks is for a supervisor that was killed: its ranks lead Unix sessions of their
// own, and would keep their devices.
func (s *Sidecar) killRanks() {
	for _, rank := range s.swapRanks(nil) {
		if rank.ExitCode == nil && rank.PID > 1 {
			_ = syscall.Kill(-rank.PID, syscall.SIGKILL) // it may have just exited
		}
	}
}
