package membership

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/lists"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// verdictTimeout is how long the supervisor has to say what its ranks did, once a
// failure elsewhere has ended the round. The cluster waits three seconds.
const verdictTimeout = 2 * time.Second

// leavingDelay is how long a node that was told to stop waits before it ends the round. A scheduler may be
// signalling every node, and the other nodes' ranks must not get one signal from it and another from their launcher.
const leavingDelay = time.Second

// Round is a node's place in one round. Any goroutine may call its methods.
type Round struct {
	*pb.Assignment
	// StoreHost and StorePort are where this node's ranks find their store.
	StoreHost string
	StorePort int

	node      *Node
	iface     string
	stopProxy func(context.Context) error // nil if the ranks use node 0's proxy
	progress  *progress                   // nil without a progress timeout

	decide    sync.Once
	decided   chan struct{}
	verdict   *pb.ReportRound // set before decided closes
	reportDue chan struct{}   // closed when the verdict is to be sent to a running round

	saving      atomic.Bool        // see KeepStore
	stopHolding context.CancelFunc // ends holdNextRound
	peerLeaving bool               // set before ended closes
	leaversGone chan struct{}

	ended    chan struct{}
	ending   *pb.RoundEnding // set before ended closes, if the cluster has said why
	followed chan struct{}   // closed when Next may use the node's state again
	err      error           // set before followed closes
	release  func()
}

func (n *Node) begin() (_ *Round, err error) {
	if n.round != nil {
		n.round.release()
	}
	a := n.view.GetAssignment()
	r := &Round{
		Assignment: a, StoreHost: a.GetMasterAddress(), StorePort: int(a.GetMasterPort()),
		node: n, iface: n.iface,
		decided: make(chan struct{}), ended: make(chan struct{}), followed: make(chan struct{}),
		reportDue: make(chan struct{}), leaversGone: make(chan struct{}),
	}
	if n.cfg.ProgressTimeout > 0 {
		r.progress, err = newProgress(n.cfg.Ranks, &n.contact.clock)
		if err != nil && n.round == nil {
			return nil, err
		}
		if err != nil {
			n.notifyf("the job goes on, but its progress is not watched in this round: %v", err)
		}
	}
	if n.cfg.LocalStore {
		r.StoreHost, r.StorePort = loopback.String(), int(n.offer.GetPort())
	}
	serving, stop := context.WithCancel(n.life)
	if n.cfg.LocalStore || a.GetNodeRank() == 0 {
		r.serveStore(serving)
	}
	if token := n.token; n.sharesStore() {
		n.tasks.Go(func() { r.keepIntroduced(serving, token) })
	}
	n.closeListener()
	r.release = sync.OnceFunc(func() {
		stop()
		r.cleanUp()
	})

	n.round = r
	n.notified.status = ""
	n.notifyf("round %d of run %q: this is node %d of %d, with %s of %d; the store is at %s",
		a.GetRound(), n.cfg.RunID, a.GetNodeRank(), a.GetNodes(), r.describeRanks(), a.GetWorldSize(),
		net.JoinHostPort(r.StoreHost, strconv.Itoa(r.StorePort)))
	var holding context.Context
	holding, r.stopHolding = context.WithCancel(n.life)
	n.tasks.Go(func() {
		defer close(r.followed)
		leaversGone := sync.OnceFunc(func() { close(r.leaversGone) })
		defer leaversGone()
		if r.err = r.follow(n.life); r.err == nil {
			r.err = r.holdNextRound(holding, leaversGone)
		}
	})
	return r, nil
}

// serveStore takes over the port that the node offered.
func (r *Round) serveStore(ctx context.Context) {
	n := r.node
	store := n.cfg.Client.WithPrefix(r.GetNamespace()).WithFence(r.GetFence()).Confined()
	var admission Gate
	if n.sharesStore() {
		g := n.newGate()
		n.tasks.Go(func() { g.load(ctx, n, r.Assignment) })
		admission = g
	}
	r.stopProxy = n.cfg.Proxy.Serve(n.listener, store, n.cfg.Host, admission)
	n.listener = nil
}

// Rank returns the global rank of one of this node's ranks.
func (r *Round) Rank(localRank int) int { return int(r.GetFirstRank()) + localRank }

// Env returns the NAME=value settings that torchrun would give a rank, and
// muster's own. They go after those of the rank's inherited environment.
func (r *Round) Env(localRank int) []string {
	cfg := &r.node.cfg
	var env []string
	set := func(name string, value any) { env = append(env, fmt.Sprint(name, "=", value)) }
	set("RANK", r.Rank(localRank))
	set("WORLD_SIZE", r.GetWorldSize())
	set("LOCAL_RANK", localRank)
	set("LOCAL_WORLD_SIZE", cfg.Ranks)
	set("GROUP_RANK", r.GetNodeRank())
	set("GROUP_WORLD_SIZE", r.GetNodes())
	set("ROLE_NAME", "default")
	set("ROLE_RANK", r.Rank(localRank))
	set("ROLE_WORLD_SIZE", r.GetWorldSize())
	set("MASTER_ADDR", r.StoreHost)
	set("MASTER_PORT", r.StorePort)
	set("TORCHELASTIC_RUN_ID", cfg.RunID)
	set("TORCHELASTIC_RESTART_COUNT", r.GetRestarts())
	set("TORCHELASTIC_MAX_RESTARTS", cfg.MaxRestarts)
	set("TORCHELASTIC_USE_AGENT_STORE", "True")
	set("MUSTER_ROUND", r.GetRound())
	set("MUSTER_FENCE", r.GetFence().Text())
	if r.progress != nil {
		set("MUSTER_PROGRESS_FILE", r.progress.file(localRank))
	} else if cfg.ProgressTimeout > 0 {
		set("MUSTER_PROGRESS_FILE", os.DevNull) // the script expects a file that it can touch
	}
	return env
}

// DefaultEnv returns settings that go before the inherited environment, so that
// the user's settings override them.
func (r *Round) DefaultEnv() []string {
	env := []string{"TORCH_NCCL_ASYNC_ERROR_HANDLING=1", "TORCHELASTIC_ERROR_FILE=", "PYTHONUNBUFFERED=1"}
	if r.node.cfg.Ranks > 1 {
		env = append(env, "OMP_NUM_THREADS=1")
	}
	// By default gloo publishes what the host's name resolves to: often loopback.
	if r.iface != "" {
		env = append(env, "GLOO_SOCKET_IFNAME="+r.iface)
	}
	return env
}

// Ended is closed when the round is over, and any ranks still running must stop.
// A cluster that is out of reach never causes that.
func (r *Round) Ended() <-chan struct{} { return r.ended }

// Succeed says that all of this node's ranks have exited with status 0. Of
// Succeed and Fail only the first call counts, and neither blocks.
func (r *Round) Succeed() { r.conclude(&pb.ReportRound{Succeeded: true}) }

// Fail says which ranks failed by themselves, which ends the round. Call it also
// once Ended has closed, at once and with no failures if there were none.
//
// Before that, no failures mean that the node is leaving. That ends the round too, so that the ranks of all nodes
// can save together. At cluster version 1, which would close the store, the round goes on until Close.
func (r *Round) Fail(failures ...ranks.Failure) {
	reports := lists.Map(failures, func(f ranks.Failure) *pb.RankFailure {
		return r.describe(pb.RankFailure_KIND_EXITED, f)
	})
	r.conclude(&pb.ReportRound{Failures: reports, Leaving: len(reports) == 0 && !wake.Closed(r.ended)})
}

func (r *Round) describe(kind pb.RankFailure_Kind, f ranks.Failure) *pb.RankFailure {
	return &pb.RankFailure{
		Kind: kind, Rank: uint32(r.Rank(f.Index)), What: clip(f.What, maxReasonBytes),
		AtUnixMicros: f.At.UnixMicro(), LastLines: clipFront(f.LastLines, maxLastLinesBytes),
	}
}

func (r *Round) conclude(verdict *pb.ReportRound) {
	r.decide.Do(func() {
		failures := verdict.GetFailures()
		slices.SortStableFunc(failures, func(a, b *pb.RankFailure) int {
			return cmp.Or(-cmp.Compare(a.GetKind(), b.GetKind()), cmp.Compare(a.GetAtUnixMicros(), b.GetAtUnixMicros()))
		})
		verdict.Round = r.GetRound()
		verdict.Failures = failures[:min(len(failures), maxReportedFailures)]
		r.verdict = verdict
		close(r.decided)
		if verdict.GetLeaving() {
			time.AfterFunc(leavingDelay, func() { close(r.reportDue) })
		} else {
			close(r.reportDue)
		}
	})
}

// localResult returns the job's result as far as this node can tell without the
// cluster. It is not known if a restart is due. It needs the supervisor's verdict, if there is a round.
func (r *Round) localResult() (known bool, result error) {
	if r == nil {
		return false, nil
	}
	n := r.node
	failures := r.verdict.GetFailures()
	noRestartLeft := int(r.GetRestarts()) >= n.cfg.MaxRestarts
	switch {
	case wake.Closed(r.ended) && r.ending != nil:
		known = noRestartLeft && r.ending.GetCause() != pb.RoundEnding_CAUSE_GROWTH
		return known, n.failure(r.ending.GetSummary(), r.ending.GetFailures())
	case len(failures) > 0:
		first := failures[0]
		why := fmt.Sprintf("rank %d on %s %s", first.GetRank(), n.cfg.Host, first.GetWhat())
		return noRestartLeft, n.failure(why, failures)
	}
	return r.verdict.GetSucceeded(), nil
}

// follow keeps the node's view current until the round is over, and reports.
func (r *Round) follow(ctx context.Context) error {
	n := r.node
	err := r.followWhileRunning(ctx)
	// When every lease has expired, the cluster may only have been cut off. The ranks may be healthy, and the job
	// could not restart, so they are left running.
	if r.GetOutlastsLeases() && (runNotFound(err) || err == nil && n.view.GetState() == pb.RunState_RUN_STATE_ABANDONED) {
		if !wake.Closed(r.decided) {
			n.notifyf("the cluster has given this run up and closed its store; the ranks are left running")
		}
		select {
		case <-r.decided:
		case <-ctx.Done():
		}
	} else if err == nil {
		r.ending = n.view.GetEnding()
		r.peerLeaving = n.view.GetLeaving()
	}
	asked := err == nil && n.view.GetState() == pb.RunState_RUN_STATE_ENDING &&
		r.ending.GetRound() == r.GetRound() && n.answered < r.GetRound()
	if asked && r.ending.GetCause() == pb.RoundEnding_CAUSE_RANK_STALLED {
		r.conclude(&pb.ReportRound{Failures: r.stalls()}) // before the supervisor signals the ranks
	}
	close(r.ended)
	if !asked {
		return err
	}
	if r.ending.GetCause() == pb.RoundEnding_CAUSE_RANK_FAILED {
		wait, cancel := awake.WithTimeout(ctx, verdictTimeout)
		defer cancel()
		select {
		case <-r.decided:
		case <-wait.Done():
		}
	}
	r.Fail()
	return n.report(ctx, r.verdict)
}

func (r *Round) followWhileRunning(ctx context.Context) (err error) {
	n := r.node
	unreported := r.reportDue
	lost := 0
	for err == nil && n.view.GetState() == pb.RunState_RUN_STATE_RUNNING &&
		n.view.GetAssignment().GetRound() == r.GetRound() {
		for ; lost < len(n.view.GetLost()); lost++ {
			n.notifyf("the lease of %s has expired; the round goes on, since the job could not restart", n.view.GetLost()[lost])
		}
		switch {
		case n.leaseLost():
			err = n.sendJoin(ctx, true) // takes the node's rank back, if it still has one
		case wake.Closed(unreported):
			unreported = nil
			err = n.report(ctx, r.verdict)
		default:
			err = n.await(ctx, unreported)
		}
	}
	return err
}

// close waits for the round to end, and then stops serving it once its store has closed.
func (r *Round) close(ctx context.Context) error {
	r.stopHolding()
	select {
	case <-r.followed:
		r.node.tasks.Go(func() {
			if r.awaitStoreClosed(r.node.life); r.node.life.Err() == nil {
				r.release()
			}
		})
		return r.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// awaitStoreClosed waits for as long as any rank may be using this node's proxy.
func (r *Round) awaitStoreClosed(ctx context.Context) {
	if r.stopProxy == nil {
		return
	}
	// No rank writes this key, so only the fence ends the wait.
	store := r.node.cfg.Client.WithPrefix(r.GetNamespace()).WithFence(r.GetFence())
	_, _ = repeat(ctx, func() (any, error) { return nil, store.Wait(ctx, "muster/end-of-round") })
}

func (r *Round) cleanUp() {
	if r.stopProxy != nil {
		ctx, cancel := awake.WithTimeout(context.Background(), leaveTimeout)
		defer cancel()
		_ = r.stopProxy(ctx) // unfinished writes would be deleted with the round's keys anyway
	}
	if r.progress != nil {
		_ = os.RemoveAll(r.progress.dir)
	}
}
