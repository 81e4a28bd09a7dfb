// Package transport carries messages between the members of a cluster: it dials, greets, authenticates and frames.
// What the messages mean is left to a [Handler]. It is not a public API, and changes without notice.
//
// A [Link] is the calling end and an [Inbound] the answering end. Each member dials each other on several lanes,
// with one connection for each, so that a large log entry never delays a heartbeat.
package transport

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/muster/muster/internal/security/certs"
)

// Lane is one of the connections from one member to another. The numbers are part of the protocol.
type Lane uint16

const (
	// LaneControl carries all that is small and urgent.
	LaneControl Lane = iota
	// LaneLog carries log entries from the leader.
	LaneLog
	// LaneForward carries writes to the leader.
	LaneForward
	// LaneMembers carries membership changes, which take longer than a control call may.
	LaneMembers
	// LaneFiles carries jobs' code and files.
	LaneFiles
	// LaneSnapshot is dialled again for each snapshot.
	LaneSnapshot
	laneCount
)

// These refuse a greeting permanently. They are part of the protocol: the caller recognizes them by their text.
const (
	ErrOtherDataDir = certs.Refusal("the cluster knows the caller by another data directory")
	ErrRemoved      = certs.Refusal("the caller was removed from the cluster")
)

// Config describes this member's end of the network.
type Config struct {
	Cluster, ID, DataDirID uint64
	Name                   string
	Listeners              []net.Listener
	Guard                  Guard
	// Dial makes every connection. Nil means the real network.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// ControlTimeout bounds a dial, and each [Link.Control].
	ControlTimeout time.Duration
	Logger         hclog.Logger
}

// Transport owns a member's listeners and its connections in both directions.
type Transport struct {
	config          Config
	handler         Handler
	unauthenticated unauthenticatedConns
	refusals        *certs.RefusalLog

	ctx        context.Context
	stop       context.CancelFunc
	goroutines sync.WaitGroup

	// mu guards inbound, and keeps a dial from starting while Close waits.
	mu      sync.Mutex
	inbound map[inboundKey]*framedConn
}

// New returns a transport that accepts nothing until Serve. Its connections end with ctx.
func New(ctx context.Context, config Config) *Transport {
	if config.Dial == nil {
		config.Dial = new(net.Dialer).DialContext
	}
	t := &Transport{config: config, refusals: certs.NewRefusalLog(config.Logger), inbound: map[inboundKey]*framedConn{}}
	t.ctx, t.stop = context.WithCancel(ctx)
	return t
}

// Serve starts to answer other members.
func (t *Transport) Serve(handler Handler) {
	t.handler = handler
	for _, listener := range t.config.Listeners {
		t.goroutines.Go(func() { t.accept(t.config.Guard.listen(listener)) })
	}
}

// Close ends every call and connection, closes the listeners, and waits for the handler to return.
func (t *Transport) Close() {
	t.mu.Lock()
	t.stop()
	t.mu.Unlock()
	for _, listener := range t.config.Listeners {
		_ = listener.Close()
	}
	t.goroutines.Wait()
}

// spawn runs work in a goroutine that Close waits for, unless the transport has stopped.
func (t *Transport) spawn(work func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ctx.Err() == nil {
		t.goroutines.Go(work)
	}
}
