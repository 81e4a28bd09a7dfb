// Package membership keeps one node in a run: it holds the lease, joins each round, serves the round's store, and
// reports what the ranks did. It starts no processes, so any supervisor can use it:
//
//	node := membership.New(config)
//	defer node.Close()
//	for {
//		round, err := node.Next(ctx)
//		if round == nil {
//			return err // the job's result
//		}
//		// Start the ranks with round.Env. When they end, or round.Ended closes,
//		// call round.Succeed or round.Fail, and stop those that are left.
//	}
package membership

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// recheckPeriod is how often a node that failed its health check tries again.
	recheckPeriod = 30 * time.Second
	// leaveTimeout bounds each step of leaving that needs the cluster.
	leaveTimeout = 3 * time.Second
	// maxOutageAfterLeaving is the longest outage through which a node that has left goes on serving the store.
	maxOutageAfterLeaving = 10 * time.Second
)

// Config describes a node and the run that it is to join.
type Config struct {
	// Client may have a prefix, below which the run then lies.
	Client *client.Client
	RunID  string

	MinNodes, MaxNodes, NodeMultiple, MaxRestarts int
	// LocalStore has each node's ranks use its own proxy, and not node 0's.
	LocalStore            bool
	LastCall, JoinTimeout time.Duration

	// Host is the node's name, Ranks how many it runs, and NodeRank the place it
	// asks for, if any.
	Host     string
	Ranks    int
	NodeRank *int
	// Address is where other nodes reach this one. By default it is the source
	// address of the connection to the cluster.
	Address netip.Addr
	// TTL is how long the node may send no heartbeat before it is lost.
	TTL time.Duration
	// ClusterTimeout is how long the cluster may be out of reach when the node
	// first joins, and when only the job's result is left to settle. Between
	// rounds JoinTimeout applies, and while ranks run there is no limit.
	ClusterTimeout time.Duration
	// ProgressTimeout, unless zero, is how long a rank may leave its progress
	// file untouched; see Round.WatchProgress.
	ProgressTimeout time.Duration
	// HealthCheck, if set, runs before each join. While it fails, the node sits out.
	HealthCheck func(context.Context) error

	// Notify is given messages for the user, from any goroutine. It must not block.
	Notify func(message string)
	Proxy  Proxy
}

// Proxy speaks the protocol of the ranks' store. tcpstore.RoundProxy implements it.
type Proxy interface {
	// Serve serves store on l until it is shut down. host names this node in reports. gate may be nil.
	Serve(l net.Listener, store backend.Backend, host string, gate Gate) (shutdown func(context.Context) error)
	// Introduce presents token to the proxy at address, and returns this host's address as that proxy saw it.
	// The result is invalid if that proxy has no gate.
	Introduce(ctx context.Context, address, token string) (seen netip.Addr, err error)
}

// Gate decides which other hosts may use a proxy.
type Gate = interface {
	Admit(ctx context.Context, peer netip.Addr) error
	Introduce(ctx context.Context, peer netip.Addr, token string) error
}

// JobError is the result of a job that failed.
type JobError struct {
	message string
	// Failures are those of the ranks, the likeliest cause first.
	Failures []*pb.RankFailure
}

func (e *JobError) Error() string { return e.message }

// Unconfirmed is the result of a node whose own ranks succeeded, but that could not learn whether the others' did.
type Unconfirmed struct{ cause error }

func (e *Unconfirmed) Error() string {
	return "this node's ranks succeeded, but the other nodes' are not known to have: " + e.cause.Error()
}

func (e *Unconfirmed) Unwrap() error { return e.cause }

// Node is one node of one run. Next and Close are for one goroutine at a time.
type Node struct {
	cfg     Config
	life    context.Context
	end     context.CancelFunc
	tasks   sync.WaitGroup
	contact contact
	joined  atomic.Bool

	// These belong to the round's goroutine while it runs, and otherwise to Next.
	view     *pb.NodeView
	lease    client.LeaseID
	keeper   *client.Keeper
	offer    *pb.NodeOffer
	iface    string       // the interface that has cfg.Address, if any does
	listener net.Listener // offered for the next round
	token    string       // see hostRecord
	unfit    string
	answered uint64 // the latest round whose end this node has reported
	notified struct {
		ending uint64
		status string
	}

	round *Round // the latest round
}

func (n *Node) failure(why string, failures []*pb.RankFailure) error {
	return &JobError{fmt.Sprintf("run %q failed: %s%s", n.cfg.RunID, why, lastLines(failures)), failures}
}

// New returns a node that has yet to join.
func New(cfg Config) *Node {
	n := &Node{cfg: cfg}
	n.life, n.end = context.WithCancel(context.Background())
	n.tasks.Go(n.watchContact)
	return n
}

func (n *Node) notifyf(format string, args ...any) { n.cfg.Notify(fmt.Sprintf(format, args...)) }

// Next waits for this node's next round. The last round's ranks must be gone, unless no restart is left. Its store
// is served until the other nodes' ranks are gone too.
//
// If there is no next round, the error is the job's result: nil, a *JobError, or whatever kept the node from taking
// part. If the cluster cannot give the result, a failure of this node's ranks is returned. Their success counts only
// if the round had no other node, and is otherwise an *Unconfirmed.
func (n *Node) Next(ctx context.Context) (*Round, error) {
	last := n.round
	if last != nil {
		last.Fail() // in case the supervisor said nothing
	}
	ctx, stop := n.contact.giveUpAfter(ctx, func() time.Duration {
		switch known, _ := last.localResult(); {
		case known:
			return n.cfg.ClusterTimeout
		case n.joined.Load():
			return n.cfg.JoinTimeout
		}
		return min(n.cfg.ClusterTimeout, n.cfg.JoinTimeout)
	})
	defer stop()

	round, err := n.next(ctx)
	if err == nil {
		return round, nil
	}
	if gaveUp, ok := errors.AsType[*outOfReach](context.Cause(ctx)); ok {
		err = gaveUp
	} else if ctx.Err() != nil || !runNotFound(err) && n.view.GetState() != pb.RunState_RUN_STATE_ABANDONED {
		return nil, err
	}
	known, result := last.localResult()
	if !known {
		return nil, err
	}
	if result == nil && last.GetNodes() > 1 {
		return nil, &Unconfirmed{err}
	}
	n.notifyf("going by what this node alone has seen: %v", err)
	return nil, result
}

func (n *Node) next(ctx context.Context) (*Round, error) {
	if n.round != nil {
		if err := n.round.close(ctx); err != nil {
			return nil, err
		}
	}
	for triedAgain := false; ; {
		n.notifyChanges()
		var err error
		switch state := n.view.GetState(); {
		case state == pb.RunState_RUN_STATE_SUCCEEDED:
			return nil, nil
		case state == pb.RunState_RUN_STATE_FAILED, state == pb.RunState_RUN_STATE_ABANDONED && triedAgain:
			return nil, n.failure(n.view.GetOutcome(), n.view.GetEnding().GetFailures())
		case state == pb.RunState_RUN_STATE_ABANDONED:
			// A node that was only cut off may revive the run. One that was never
			// in a round was waiting for the run id to become free.
			if n.round == nil {
				n.view, n.notified.ending, n.answered = nil, 0, 0
			}
			n.dropLease()
			err = n.join(ctx)
			triedAgain = n.view.GetState() == state
		case n.leaseLost(), n.view.GetRole() == pb.NodeRole_NODE_ROLE_AWAY && state != pb.RunState_RUN_STATE_ENDING:
			err = n.join(ctx)
		case n.view.GetAssignment() != nil && state == pb.RunState_RUN_STATE_RUNNING:
			return n.begin()
		case n.view.GetAssignment().GetRound() > n.answered:
			err = n.report(ctx, &pb.ReportRound{Round: n.view.GetAssignment().GetRound()})
		case n.unfit != "":
			err = n.sitOut(ctx)
		default:
			err = n.await(ctx, nil)
		}
		if err != nil {
			return nil, err
		}
	}
}

func (n *Node) sitOut(ctx context.Context) error {
	pause, cancel := context.WithTimeout(ctx, recheckPeriod)
	defer cancel()
	if err := n.await(ctx, pause.Done()); err != nil || pause.Err() == nil {
		return err
	}
	return n.join(ctx)
}

// Leave is Close for a node whose ranks are gone. If other nodes' ranks use its proxy,
// it serves them until they are gone too, the cluster stays out of reach, or ctx ends.
func (n *Node) Leave(ctx context.Context) {
	defer n.Close()
	n.end()
	n.tasks.Wait()
	n.dropLease() // which ends the round, if it is still running
	if n.round == nil || n.round.GetNodes() == 1 || n.cfg.LocalStore {
		return
	}
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	n.tasks.Go(func() {
		for wake.After(ctx, contactPeriod) {
			n.contact.record(n.cfg.Client.Trouble())
			since, trouble := n.contact.state()
			if trouble != nil && n.contact.clock.Since(since) >= min(maxOutageAfterLeaving, n.cfg.ClusterTimeout) {
				n.notifyf("no longer serving the store, since the cluster is out of reach: %v", trouble)
				giveUp()
			}
		}
	})
	notice := time.AfterFunc(noticeDelay,
		func() { n.notifyf("serving the store until the other nodes' ranks have stopped") })
	defer notice.Stop()
	n.round.awaitStoreClosed(ctx)
}

// Close leaves the run. If the node's ranks had not finished, their round ends.
func (n *Node) Close() {
	n.end()
	n.tasks.Wait()
	if n.round != nil {
		n.round.release()
	}
	n.closeListener()
	n.dropLease()
}
