// Package barrier takes a caller through a barrier: it arrives, waits, and at
// the deadline finds out who is absent. The client and StoreService share it.
package barrier

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// listAbsentTimeout bounds the query for the absent ranks, which runs after the deadline.
const listAbsentTimeout = 5 * time.Second

// Pass returns the barrier once it is open, with its values if gather is set.
//
// If ctx's deadline comes first, the error is a CODE_TIMEOUT that names the
// absent, and the barrier that lists them is returned with it. The arrival still counts.
func Pass(
	ctx context.Context, store backend.Backend, prefix []byte, arrival *pb.ArriveAtBarrier, gather bool,
) (*pb.Barrier, error) {
	do := func(ctx context.Context, req *pb.Request) (*pb.Barrier, error) {
		req.Prefix = prefix
		resp, err := store.Do(ctx, req)
		return resp.GetRendezvous().GetBarrier(), err
	}
	arrive := func(ctx context.Context) (*pb.Barrier, error) {
		return do(ctx, ops.RendezvousCommand(&pb.RendezvousCommand{
			Command: &pb.RendezvousCommand_Arrive{Arrive: arrival},
		}))
	}
	await := func(ctx context.Context) (*pb.Barrier, error) {
		return do(ctx, ops.RendezvousQuery(&pb.RendezvousQuery{Query: &pb.RendezvousQuery_AwaitBarrier{
			AwaitBarrier: &pb.AwaitBarrier{Name: arrival.GetName(), Values: gather, Round: arrival.GetRound()},
		}}))
	}

	state, err := arrive(ctx)
	// A long outage can outlast the session, and an arrival is safe to repeat.
	for pb.AsError(err).GetCode() == pb.Code_CODE_SESSION_EXPIRED && ctx.Err() == nil {
		state, err = arrive(ctx)
	}
	arrived := err == nil
	if arrived && (gather || !isOpen(state)) {
		state, err = await(ctx)
	}
	if !errors.Is(err, context.DeadlineExceeded) {
		return state, err
	}

	listing, cancel := context.WithTimeout(context.WithoutCancel(ctx), listAbsentTimeout)
	defer cancel()
	// Otherwise a very short timeout would list the caller itself as absent.
	if !arrived {
		if pb.AsError(err).GetCode() != pb.Code_CODE_TIMEOUT {
			return nil, err
		}
		if _, err := arrive(listing); err != nil {
			return nil, err
		}
	}
	switch state, err = do(listing, ops.GetBarrier(arrival.GetName())); {
	case err != nil:
		return nil, fmt.Errorf("barrier %q timed out, and the absent cannot be named: %w", arrival.GetName(), err)
	case isOpen(state), state.GetFailure() != "":
		return await(listing) // it has just opened or failed
	}
	return state, timeout{pb.Errorf(pb.Code_CODE_TIMEOUT, "barrier %q timed out with %d of %d ranks present: %s",
		arrival.GetName(), state.GetArrived(), state.GetSize(), state.GetSummary())}
}

func isOpen(state *pb.Barrier) bool { return state.GetArrived() == state.GetSize() }

// timeout matches the context's error too, as a backend's errors do.
type timeout struct{ failure *pb.Error }

func (e timeout) Error() string   { return e.failure.Error() }
func (e timeout) Unwrap() []error { return []error{e.failure, context.DeadlineExceeded} }
