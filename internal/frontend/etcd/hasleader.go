package etcd

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/internal/util/wake"
)

// A caller that sends the hasleader metadata wants to fail rather than wait for a quorum.
const (
	// proxyGracePeriod gives a proxy time to move to another member before it rejects a call. A member needs no grace
	// period, because it reports no trouble during an ordinary election.
	proxyGracePeriod = time.Second
	// streamGracePeriod is how long trouble must last before open streams are ended.
	streamGracePeriod = 3 * time.Second
	// An open stream checks for trouble every troublePeriod and, once there is trouble, every troublePoll.
	troublePeriod = time.Second
	troublePoll   = 50 * time.Millisecond
)

func requiresLeader(ctx context.Context) bool {
	values := metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey)
	return len(values) > 0 && values[0] == rpctypes.MetadataHasLeader
}

func (f *frontend) checkLeader(ctx context.Context) error {
	var gracePeriod time.Duration
	if f.proxyID != 0 {
		gracePeriod = proxyGracePeriod
	}
	if requiresLeader(ctx) && f.troubledFor(ctx, gracePeriod) {
		return rpctypes.ErrGRPCNoLeader
	}
	return nil
}

// troubledFor reports whether the backend is in trouble now and stays so for the whole grace period.
func (f *frontend) troubledFor(ctx context.Context, gracePeriod time.Duration) bool {
	for began := time.Now(); f.trouble() != ""; {
		if time.Since(began) >= gracePeriod || !wake.After(ctx, troublePoll) {
			return true
		}
	}
	return false
}

// serveStream runs a streaming call until end is called with the call's error, or with nil. start must not block.
// serveStream does not wait for start's goroutines, because one that is blocked on the stream is released only when the
// handler returns.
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
				if f.troubledFor(ctx, streamGracePeriod) {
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
