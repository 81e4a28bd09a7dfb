package etcd

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/internal/util/wake"
)

// A caller that sends the metadata hasleader would sooner fail than wait for a quorum.
const (
	// proxyPatience lets a proxy move to another member before it refuses a call.
	// A member needs none: it reports no trouble during an ordinary election.
	proxyPatience = time.Second
	// streamPatience is how long trouble lasts before it ends open streams.
	streamPatience = 3 * time.Second
	// An open stream looks for trouble every troublePeriod, and then for its end every troublePoll.
	troublePeriod = time.Second
	troublePoll   = 50 * time.Millisecond
)

func requiresLeader(ctx context.Context) bool {
	values := metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey)
	return len(values) > 0 && values[0] == rpctypes.MetadataHasLeader
}

func (f *frontend) checkLeader(ctx context.Context) error {
	var patience time.Duration
	if f.proxyID != 0 {
		patience = proxyPatience
	}
	if requiresLeader(ctx) && f.troubledFor(ctx, patience) {
		return rpctypes.ErrGRPCNoLeader
	}
	return nil
}

// troubledFor reports whether there is trouble now, and for all of the time given.
func (f *frontend) troubledFor(ctx context.Context, patience time.Duration) bool {
	for began := time.Now(); f.trouble() != ""; {
		if time.Since(began) >= patience || !wake.After(ctx, troublePoll) {
			return true
		}
	}
	return false
}

// serveStream runs a streaming call until end is called, with the call's error or
// with nil. start must not block. The goroutines it starts are not waited for,
// since one that is stuck on the stream is released only when the handler returns.
func (f *frontend) serveStream(parent context.Context, start func(ctx context.Context, end func(error))) error {
	if err := f.checkLeader(parent); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(parent)
	defer cancel()
	ended := make(chan error, 1)
	end := func(err error) {
		select {
		case ended <- err:
		default:
		}
	}
	start(ctx, end)
	if requiresLeader(ctx) {
		go func() {
			for wake.After(ctx, troublePeriod) {
				if f.troubledFor(ctx, streamPatience) {
					end(rpctypes.ErrGRPCNoLeader)
				}
			}
		}()
	}
	select {
	case err := <-ended:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
