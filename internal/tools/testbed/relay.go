package testbed

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/muster/muster/internal/util/origin"
)

// relay stands in front of one port of a member, and outlives its restarts.
type relay struct {
	listener net.Listener
	dial     func(context.Context) (net.Conn, error)
	// identify reads from a new connection who dialled it.
	identify func(io.Reader) (uint64, error)
	stop     context.CancelFunc
	running  sync.WaitGroup

	mu sync.Mutex
	// links is keyed by the dialer's id, so a connection can be filed before
	// anyone knows which member has that id.
	links map[uint64]*Link
}

// anyone is the dialer of every connection that does not identify its sender.
const anyone = 0

func anonymous(io.Reader) (uint64, error) { return anyone, nil }

func startRelay(
	dial func(context.Context) (net.Conn, error), identify func(io.Reader) (uint64, error),
) (*relay, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	listener = origin.WithoutOtherUsers(listener, nil) // a member would take them for this user
	ctx, stop := context.WithCancel(context.Background())
	r := &relay{listener: listener, dial: dial, identify: identify, stop: stop, links: map[uint64]*Link{}}
	r.running.Go(func() {
		for ctx.Err() == nil {
			if caller, err := listener.Accept(); err == nil {
				r.running.Go(func() { r.serve(ctx, caller) })
			} else {
				time.Sleep(time.Millisecond) // Out of descriptors, or closing.
			}
		}
	})
	return r, nil
}

func (r *relay) addr() string { return r.listener.Addr().String() }

func (r *relay) close() {
	r.stop()
	_ = r.listener.Close()
	r.running.Wait()
}

func (r *relay) link(dialer uint64) *Link {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.links[dialer] == nil {
		r.links[dialer] = newLink()
	}
	return r.links[dialer]
}

func (r *relay) heal() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, link := range r.links {
		link.Heal()
	}
}

func (r *relay) serve(ctx context.Context, caller net.Conn) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	context.AfterFunc(ctx, func() { _ = caller.Close() })

	var greeting bytes.Buffer
	dialer, err := r.identify(io.TeeReader(caller, &greeting))
	if err != nil {
		dialer = anyone // The member itself refuses unknown callers.
	}
	opening := greeting.Bytes()
	if errors.Is(err, errUnsignedRequest) {
		// Otherwise a member could go on to use the connection for Raft, past its link's faults.
		opening = bytes.Replace(opening, []byte("\r\n"), []byte("\r\nConnection: close\r\n"), 1)
	}
	link := r.link(dialer)
	conn := &connection{close: hangUp}
	if !link.admit(conn) {
		return
	}
	defer link.forget(conn)

	if !link.await(ctx, conn, requests, time.Now()) {
		return
	}
	member, err := r.dial(ctx)
	if err != nil {
		link.await(ctx, conn, replies, time.Now()) // A refusal is a reply too.
		return
	}
	context.AfterFunc(ctx, func() { _ = member.Close() })

	var pumps sync.WaitGroup
	pumps.Go(func() {
		if link.pump(ctx, conn, requests, member, io.MultiReader(bytes.NewReader(opening), caller)) {
			hangUp()
		}
	})
	if link.pump(ctx, conn, replies, caller, member) {
		hangUp()
	}
	pumps.Wait()
}
