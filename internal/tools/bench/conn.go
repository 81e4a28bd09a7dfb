package bench

import (
	"context"
	"fmt"
	"time"
)

// The protocols.
const (
	Native   = "native"
	Etcd     = "etcd"
	TCPStore = "tcpstore"
)

// Protocols lists them.
var Protocols = []string{Native, Etcd, TCPStore}

// conn is one connection, with keys relative to the run's prefix.
type conn interface {
	// put returns once the write is acknowledged.
	put(ctx context.Context, key string, value []byte) error
	// get returns nil for a missing key.
	get(ctx context.Context, key string) ([]byte, error)
	increment(ctx context.Context, key string) (int64, error)
	// expect prepares to wait for a key.
	expect(ctx context.Context, key string) (wait func() error, err error)
	// barrier prepares to pass a barrier.
	barrier(ctx context.Context, name string, rank, size int) (pass func() error, err error)
	clear(ctx context.Context) error
	close()
}

// leaser is a conn whose protocol has leases.
type leaser interface {
	grant(ctx context.Context, ttl time.Duration) (int64, error)
	// renew returns those of the leases that are still alive.
	renew(ctx context.Context, leases []int64) ([]int64, error)
}

// connectTimeout is how long a server may take to answer a first read.
const connectTimeout = 30 * time.Second

// connect opens n connections and uses each, so that connecting is not measured.
func (r *run) connect(ctx context.Context, n int) error {
	r.conns = make([]conn, n)
	return each(ctx, n, setUpWidth, func(stepCtx context.Context, i int) (err error) {
		endpoint := r.Endpoints[i%len(r.Endpoints)]
		var c conn
		switch r.Protocol {
		case Native:
			c, err = r.dialNative()
		case Etcd:
			c, err = dialEtcd(endpoint, r)
		case TCPStore:
			c, err = dialTCPStore(ctx, endpoint, r.Prefix)
		}
		if err == nil {
			r.conns[i] = c
			stepCtx, cancel := context.WithTimeout(stepCtx, connectTimeout)
			defer cancel()
			_, err = c.get(stepCtx, "hello")
		}
		if err != nil {
			return fmt.Errorf("connection %d of %d: %w", i+1, n, err)
		}
		return nil
	})
}

// connectClients opens as many connections as the clients are to have.
func (r *run) connectClients(ctx context.Context) error {
	if r.Protocol == TCPStore {
		return r.connect(ctx, r.Clients)
	}
	if r.Clients == 1 && r.Protocol == Etcd {
		// It takes the members in turn, so that the result does not depend on which one leads.
		return r.connect(ctx, len(r.Endpoints))
	}
	return r.connect(ctx, min(r.Connections, r.Clients))
}

func (r *run) conn(i int) conn { return r.conns[i%len(r.conns)] }

func (r *run) disconnect() {
	_ = each(context.Background(), len(r.conns), setUpWidth, func(_ context.Context, i int) error {
		if r.conns[i] != nil {
			r.conns[i].close()
		}
		return nil
	})
}
