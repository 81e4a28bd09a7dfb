package consensus

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/disk"
	"github.com/muster/muster/transport"
)

// ErrNotLeader is the error of a call that only the leader can serve.
var ErrNotLeader = errors.New("the member is not the leader")

// Config describes a Node, apart from what its data directory says.
type Config struct {
	// Network needs only its Listeners, Guard and Dial.
	Network transport.Config
	// NeverRan says that the cluster cannot have run before, so that a lone member need not wait for former peers.
	NeverRan bool
	// ElectionTimeout and HeartbeatInterval are zero unless the operator chose them.
	ElectionTimeout, HeartbeatInterval time.Duration
	// SnapshotCount is the most log entries between two snapshots.
	SnapshotCount uint64
	// Leaving is closed once the member should no longer become the leader.
	Leaving <-chan struct{}
	Logger  hclog.Logger
	Metrics prometheus.Registerer
}

func (c Config) network() transport.Config {
	c.Network.ControlTimeout, c.Network.Logger = c.controlTimeout(), c.Logger
	return c.Network
}

// Callbacks are how a Node calls the rest of its member.
type Callbacks struct {
	// Lead is called, and must return at once, before anyone else sees that this member has become the leader.
	Lead func(*Leadership)
	// Submit gives the leader an encoded batch for the log, and must not block. It calls refuse if the batch may
	// not have committed.
	Submit func(batch []byte, refuse func(error))
	// ChangeMembers has the leader make a change, unless that is nil, and list the members.
	ChangeMembers func(context.Context, *Leadership, *pb.MemberChange) (*pb.MemberList, error)
	// Describe adds to this member's status what the Node does not know.
	Describe func(*peerpb.PeerStatus)
	// Files and ListWaits answer other members' CallFiles and ListWaits.
	Files     func(ctx context.Context, from uint64, call *peerpb.FilesCall) *peerpb.FilesReply
	ListWaits func(prefix []byte, limit uint32) *pb.WaitList
	// Expelled says that the member must stop, for transport.ErrRemoved or transport.ErrOtherDataDir. Any other cause
	// means that it has lost entries. It may be called more than once, and must not block.
	Expelled func(cause error)
}

// syncer is the part of the data directory, beside raft's three stores, that a running Node needs.
type syncer interface {
	SyncVote() error
	SyncTime() time.Duration
	AppendingFor() time.Duration
}

// Node is one member's part in Raft.
type Node struct {
	config    Config
	callbacks Callbacks
	logger    hclog.Logger
	metrics   metrics
	store     *disk.Store
	disk      syncer
	transport *transport.Transport
	self      Member
	// initial are the members that there were when the data directory was made.
	initial []Member

	// started is closed once raft is set. Raft calls its transport and its state machine before that.
	started chan struct{}
	raft    *raft.Raft
	rpcs    chan raft.RPC
	// reloadMu orders the changes to raft's settings.
	reloadMu sync.Mutex
	// futures has a unit taken for each entry that raft has yet to answer for.
	futures *semaphore.Weighted

	leadership atomic.Pointer[Leadership]
	follower   follower
	applied    appliedIndex
	reads      readQueue
	snapshots  snapshotTrigger
	admission  admission

	// rosterMu orders the changes of roster.
	rosterMu sync.Mutex
	roster   atomic.Pointer[Roster]
	// changing is held by the leader for a whole membership change.
	changing *semaphore.Weighted
	pause    atomic.Pointer[replicationPause]

	// ctx ends when the member stops. connected also ends when it is expelled.
	ctx, connected   context.Context
	stop, disconnect context.CancelFunc
	goroutines       sync.WaitGroup
}

// New returns a Node that does nothing until Start. It stops when ctx ends, and must be closed in any case.
func New(ctx context.Context, config Config, store *disk.Store) (*Node, error) {
	initial, err := ParseMembers(store.Identity.Members)
	if err != nil {
		return nil, err
	}
	n := &Node{
		config: config, logger: config.Logger, metrics: newMetrics(config.Metrics),
		store: store, disk: store, initial: initial,
		started: make(chan struct{}), rpcs: make(chan raft.RPC), futures: semaphore.NewWeighted(math.MaxInt64),
		follower:  follower{nudge: wake.NewSignal(), disconnects: wake.NewSignal()},
		reads:     readQueue{arrived: wake.NewSignal()},
		snapshots: snapshotTrigger{maxEntries: config.SnapshotCount, due: wake.NewSignal(), taking: wake.NewLock()},
		admission: admission{greeted: make(chan struct{}), leaderless: wake.NewSignal()},
		changing:  semaphore.NewWeighted(1),
	}
	n.ctx, n.stop = context.WithCancel(ctx)
	n.connected, n.disconnect = context.WithCancel(n.ctx)
	n.self, _ = findMember(initial, store.Identity.MemberID)
	n.self.DataDirID = store.Identity.DataDirID

	network := config.network()
	network.Cluster = n.ClusterID()
	network.ID, network.Name, network.DataDirID = n.self.ID, n.self.Name, n.self.DataDirID
	n.transport = transport.New(n.connected, network)
	n.leadership.Store(n.newLeadership(0, 0))
	n.admission.unconfirmedPeers.Store(&initial)
	n.admission.savedReached = store.PeerIndexes()
	n.roster.Store(&Roster{})
	n.setRoster(initial, nil)
	return n, nil
}

// Start loads the latest snapshot into machine and begins to take part in the cluster.
func (n *Node) Start(machine StateMachine, callbacks Callbacks) (err error) {
	config := raft.DefaultConfig()
	config.LocalID, config.Logger = serverID(n.self.ID), raftLogger{n.logger.Named("raft")}
	timeout := n.config.raftTimeout()
	config.HeartbeatTimeout, config.ElectionTimeout, config.LeaderLeaseTimeout = timeout, timeout, timeout
	// Commit notices do this timer's job, unless one is lost.
	config.CommitTimeout = 250 * time.Millisecond
	// takeSnapshots decides when a snapshot is due.
	config.SnapshotThreshold, config.SnapshotInterval = math.MaxUint64, 24*time.Hour
	config.MaxAppendEntries = 256
	config.NoLegacyTelemetry = true

	n.callbacks = callbacks
	log := lazyLog{n.store.Log}
	n.raft, err = raft.NewRaft(config, applier{n, machine}, log, n.store.Stable, n.store.Snapshots, sender{n})
	// Raft settles for an older snapshot if the latest does not load, and hides why.
	if cause := machine.Err(); cause != nil {
		return cause
	} else if err != nil {
		return err
	}
	n.admission.founding = !n.store.Identity.Joined && n.raft.LastIndex() <= 1
	close(n.started)
	roster := n.LatestRoster()
	n.transport.Serve(receiver{n})
	n.store.SavePeerIndexes(n.reachedIndexes)
	for _, loop := range []func(){
		n.greetOrFound, n.nudgeRaft, n.trackLeadership, n.watchLeader, n.watchRemoval, n.confirmReads, n.takeSnapshots,
	} {
		n.goroutines.Go(loop)
	}
	n.logger.Info("member started", "name", n.self.Name, "id", fmt.Sprintf("%x", n.self.ID),
		"cluster", fmt.Sprintf("%x", n.ClusterID()), "members", len(roster.Members), "last_index", n.raft.LastIndex())
	return nil
}

// awaitStart reports whether raft is set, and ctx still live.
func (n *Node) awaitStart(ctx context.Context) bool {
	select {
	case <-n.started:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Close stops the Node. It leaves the data directory open.
func (n *Node) Close() {
	// Under this lock, so that no new peer starts its goroutines afterwards.
	n.rosterMu.Lock()
	n.stop()
	n.rosterMu.Unlock()
	n.transport.Close()
	if n.raft != nil {
		// Raft never answers a proposal that it still holds at shutdown. Without
		// a transport it soon steps down, which answers them all.
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		_ = n.futures.Acquire(ctx, math.MaxInt64)
		_ = n.raft.Shutdown().Error() // which only waits
	}
	n.goroutines.Wait()
}

// Propose appends an entry to the leader's log. It calls done with nil once this member has applied the entry.
// After an error the entry may still commit.
func (n *Node) Propose(data []byte, done func(error)) {
	if !n.futures.TryAcquire(1) { // Close is waiting
		done(ErrNotLeader)
		return
	}
	future := n.raft.Apply(data, 0)
	go func() {
		defer n.futures.Release(1)
		done(future.Error())
	}()
}

// Self is this member, as its data directory describes it.
func (n *Node) Self() Member { return n.self }

// ClusterID identifies the cluster.
func (n *Node) ClusterID() uint64 { return n.store.Identity.ClusterID }

// Term is this member's current term.
func (n *Node) Term() uint64 { return n.raft.CurrentTerm() }

// CommitIndex is the last entry of this member's log that it knows to have committed.
func (n *Node) CommitIndex() uint64 { return n.raft.CommitIndex() }

// LastIndex is the last entry of this member's log.
func (n *Node) LastIndex() uint64 { return n.raft.LastIndex() }

// Entry returns what was proposed at an index of this member's log, or nil if the entry is one of Raft's own.
func (n *Node) Entry(index uint64) ([]byte, error) {
	var entry raft.Log
	if err := n.store.Log.GetLog(index, &entry); err != nil || entry.Type != raft.LogCommand {
		return nil, err
	}
	return entry.Data, nil
}

func (n *Node) reload(change func(*raft.ReloadableConfig)) {
	n.reloadMu.Lock()
	defer n.reloadMu.Unlock()
	config := n.raft.ReloadableConfig()
	change(&config)
	_ = n.raft.ReloadConfig(config) // it refuses only an election timeout below raftTimeout
}

// raftLogger lowers raft's routine messages to the debug level. The Node reports
// elections, snapshots and unreachable members itself, once each.
type raftLogger struct{ hclog.Logger }

func (l raftLogger) Info(msg string, args ...any)  { l.Debug(msg, args...) }
func (l raftLogger) Warn(msg string, args ...any)  { l.Debug(msg, args...) }
func (l raftLogger) With(args ...any) hclog.Logger { return raftLogger{l.Logger.With(args...)} }

func (l raftLogger) Error(msg string, args ...any) {
	switch msg {
	case "failed to make requestVote RPC", "failed to heartbeat to", "failed to appendEntries to",
		"failed to take snapshot", // takeSnapshot tries again, and its caller reports a real failure
		"failed to get log":       // a snapshot follows; damage is reported by the data directory
		l.Debug(msg, args...)
	default:
		l.Logger.Error(msg, args...)
	}
}
