// Package link keeps the client connected to a member that can serve, and batches its calls onto one stream.
package link

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

type Dial = func(ctx context.Context, network, address string) (net.Conn, error)

// Link is a session.Link.
type Link struct {
	ctx        context.Context
	stop       context.CancelFunc
	goroutines sync.WaitGroup
	dial       Dial
	tlsOptions certs.ClientOptions
	tls        *certs.Client
	login      *login // nil unless the link acts as a user
	fixed      bool
	// changed is raised when an endpoint's connection or health changes.
	changed wake.Signal
	// tried is closed, by noteTried, once any endpoint has answered or failed.
	tried     chan struct{}
	noteTried func()

	// mu guards all below, the endpoints' state, and connections' health.
	mu        sync.Mutex
	endpoints []*endpoint
	// cluster is the id of the cluster that the learned endpoints belong to.
	cluster uint64
	// current carries the calls. It is nil while no member answers.
	current *connection
	// preferred is the endpoint in use, or the one to try first.
	preferred int
	// switched is closed and replaced when current changes.
	switched chan struct{}
	// health is the latest report on a current connection.
	health *pb.Health
	// pingTimeouts counts the connections dropped for missed pings since the last reply.
	pingTimeouts int
	// troubleSwitches counts the members that were left because of trouble, with calls in flight, since the last reply.
	// After such a switch, current is kept until stayUntil.
	troubleSwitches int
	stayUntil       time.Time
	calls           callTable
}

// New starts connecting. With fixed, it learns no other endpoints. A nil dial uses the real network.
func New(endpoints []string, fixed bool, tlsOptions certs.ClientOptions, dial Dial) (*Link, error) {
	if len(endpoints) == 0 {
		return nil, errors.New("no endpoints were given")
	}
	// A random start spreads clients over the members.
	l := &Link{
		fixed: fixed, changed: wake.NewSignal(), switched: make(chan struct{}), preferred: rand.N(len(endpoints)),
	}
	if l.dial = dial; dial == nil {
		l.dial = new(net.Dialer).DialContext
	}
	l.tried = make(chan struct{})
	l.noteTried = sync.OnceFunc(func() { close(l.tried) })
	l.calls.byID = map[uint64]*call{}
	secure, err := certs.NewClient(tlsOptions)
	if err != nil {
		return nil, err
	}
	l.tlsOptions = tlsOptions
	l.tls = secure
	for _, text := range endpoints {
		e, err := l.parseEndpoint(text)
		if err != nil {
			return nil, err
		}
		l.endpoints = append(l.endpoints, e)
	}
	l.ctx, l.stop = context.WithCancel(context.Background())
	l.goroutines.Go(l.supervise)
	return l, nil
}

func (l *Link) parseEndpoint(text string) (*endpoint, error) {
	addr, secure, err := certs.ParseEndpoint(text, l.tlsOptions)
	return &endpoint{addr: addr, secure: secure, failure: "no answer yet"}, err
}

// Close fails every call with CODE_CLOSED.
func (l *Link) Close() {
	l.stop()
	l.goroutines.Wait()
}

var errClosed = pb.Errorf(pb.Code_CODE_CLOSED, "the client is closed")

// Health returns the current member's latest report, or nil before the first.
func (l *Link) Health() *pb.Health {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.health
}

// Trouble is why calls are not being answered, or nil.
func (l *Link) Trouble() *pb.Error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.current != nil {
		if trouble := l.current.health.GetTrouble(); trouble != "" {
			return &pb.Error{Code: pb.Code_CODE_NO_QUORUM, Message: trouble}
		}
		return nil
	}
	return l.unreachable()
}

func (l *Link) unreachable() *pb.Error {
	var failures []string
	for _, e := range l.endpoints {
		failures = append(failures, e.addr+": "+e.failure)
	}
	return pb.Errorf(pb.Code_CODE_UNREACHABLE, "no member can be reached (%s)", strings.Join(failures, "; "))
}

// await returns the connection in use, and a channel that is closed when it no longer is.
func (l *Link) await(ctx context.Context) (*connection, <-chan struct{}, error) {
	for {
		l.mu.Lock()
		current, switched := l.current, l.switched
		l.mu.Unlock()
		switch {
		case l.ctx.Err() != nil:
			return nil, nil, errClosed
		case ctx.Err() != nil:
			return nil, nil, backend.Interrupted(ctx, l.Trouble(), false)
		case current != nil:
			return current, switched, nil
		}
		select {
		case <-switched:
			if refusal := l.refusal(); refusal != nil {
				return nil, nil, refusal
			}
		case <-ctx.Done():
		case <-l.ctx.Done():
		}
	}
}

// LocalAddr is the source address of the connection in use.
func (l *Link) LocalAddr(ctx context.Context) (netip.Addr, error) {
	current, _, err := l.await(ctx)
	if err != nil {
		return netip.Addr{}, err
	}
	return current.local, nil
}
