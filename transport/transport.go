// Package transport connects the members of a cluster: it carries raft's RPCs,
// forwarded writes, read confirmations and commit notices. Start at raft.go for
// what raft calls, at calls.go for what the server does, and at inbound.go for
// the other end.
//
// Each member dials each other on several lanes, one connection for each, so
// that a large entry never delays a heartbeat.
package transport

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

type lane uint16

const (
	// laneControl carries all that is small and urgent.
	laneControl lane = iota
	laneLog
	laneForward
	// laneMembers carries changes of members, which take longer than a control call may.
	laneMembers
	// laneFiles carries jobs' code and files.
	laneFiles
	// laneSnapshot is dialled anew for each snapshot.
	laneSnapshot
	laneCount
)

const (
	// minControlTimeout is the least that Config.controlTimeout can be.
	minControlTimeout = time.Second
	// bulkTimeout bounds the writing of one frame, and an append.
	bulkTimeout = 30 * time.Second
	// redialPause is how often raft's calls try a peer that is away.
	redialPause = 50 * time.Millisecond
)

// Config describes one member's place in the cluster.
type Config struct {
	Cluster uint64
	Self    Member
	// Peers are the other members until raft has a configuration.
	Peers     []Member
	Listeners []net.Listener
	Guard     Guard
	// Dial makes every connection. Nil means the real network.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Stalled reports that this member's disk is stuck. A leader then sends
	// nothing, so that the others replace it.
	Stalled func() bool
	// SyncVote returns once raft's term and vote are on disk.
	SyncVote func() error
	// Held is what Transport.Held returned before this member last stopped.
	Held map[uint64]uint64
	// Found is set for an initial member that has yet to take part in a cluster. It is called once one may be formed.
	Found func()
	// Unprecedented says that the cluster cannot have run before, so that a lone founder need not listen for former peers.
	Unprecedented bool
	// ElectionTimeout and HeartbeatInterval are zero unless the operator chose them.
	ElectionTimeout, HeartbeatInterval time.Duration
	Logger                             hclog.Logger
}

// controlTimeout bounds a dial and a call on the control lane. A peer that
// misses it is taken for gone, and all its lanes are dialled again.
func (c *Config) controlTimeout() time.Duration { return max(minControlTimeout, c.ElectionTimeout) }

// Handler answers what peers ask beyond raft's own RPCs.
type Handler interface {
	// Forward takes an encoded batch for the log, without blocking. It calls
	// refuse if the batch may not have committed.
	Forward(batch []byte, refuse func(error))
	// ReadIndex confirms an index for a peer that was in the given term.
	ReadIndex(ctx context.Context, from, term uint64) (uint64, error)
	Standing() *peerpb.PeerStatus
	Files(ctx context.Context, from uint64, call *peerpb.FilesCall) *peerpb.FilesReply
	// Members has the leader make a change, unless that is nil, and list the members.
	Members(ctx context.Context, change *pb.MemberChange) (*pb.MemberList, error)
	ListWaits(prefix []byte, limit uint32) *pb.WaitList
}

// Transport is a raft.Transport with pre-vote.
type Transport struct {
	config    Config
	rpcs      chan raft.RPC
	strangers strangers

	// serving is closed once raft and handler are set.
	serving chan struct{}
	raft    *raft.Raft
	handler Handler

	follower follower

	// rosterMu orders the changes of roster.
	rosterMu sync.Mutex
	roster   atomic.Pointer[Roster]
	// hearsay has members that the roster may be too old to hold, until this
	// member next finds itself a voter in a new one. Guard admits their hosts.
	hearsay atomic.Pointer[[]Member]
	pause   atomic.Pointer[replicationPause]
	// introduced is closed once this member may vote.
	introduced chan struct{}
	awaited    atomic.Pointer[[]Member]
	disowned   chan error

	refusals  *certs.RefusalLog
	inboundMu sync.Mutex
	inbound   map[inboundKey]*framedConn

	ctx        context.Context
	stop       context.CancelFunc
	goroutines sync.WaitGroup
}

// New returns a transport that accepts nothing until Serve.
func New(config Config) *Transport {
	t := &Transport{
		config: config, rpcs: make(chan raft.RPC), introduced: make(chan struct{}), disowned: make(chan error, 1),
		serving: make(chan struct{}), inbound: map[inboundKey]*framedConn{},
	}
	t.follower.nudge, t.follower.hangups = wake.NewSignal(), wake.NewSignal()
	t.refusals = certs.NewRefusalLog(config.Logger)
	t.ctx, t.stop = context.WithCancel(context.Background())
	t.roster.Store(&Roster{})
	t.hearsay.Store(&config.Peers)
	t.setRoster(append([]Member{config.Self}, config.Peers...), nil)
	return t
}

// Serve starts answering peers.
func (t *Transport) Serve(r *raft.Raft, handler Handler) {
	t.raft, t.handler = r, handler
	close(t.serving)
	t.Refresh()
	for _, listener := range t.config.Listeners {
		t.goroutines.Go(func() { t.accept(t.config.Guard.listen(listener)) })
	}
	t.goroutines.Go(t.introduce)
	t.goroutines.Go(t.nudgeRaft)
}

// awaitServing reports whether Serve has been called and ctx is still live.
func (t *Transport) awaitServing(ctx context.Context) bool {
	select {
	case <-t.serving:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Close ends every call and connection. Call it before raft's Shutdown, which
// waits for calls to peers that are away.
func (t *Transport) Close() error {
	t.stop()
	for _, listener := range t.config.Listeners {
		_ = listener.Close() // raft closes its transport a second time
	}
	// Whoever takes this lock later sees that t.ctx has ended, and starts nothing.
	t.rosterMu.Lock()
	for _, p := range t.Roster().peers {
		p.hangUp(raft.ErrTransportShutdown)
	}
	t.rosterMu.Unlock()
	t.goroutines.Wait()
	return nil
}
