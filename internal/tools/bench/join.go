package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// hostTTL is the launcher's default.
const hostTTL = 30 * time.Second

// join simulates the hosts of one job. Each makes its own connection, session
// and lease, joins the run, and brings its ranks to a barrier, all of which is timed.
func (r *run) join(ctx context.Context) error {
	r.conns = make([]conn, r.Clients)
	leases := make([]client.LeaseID, r.Clients)
	// Real hosts do not share one machine's processors for their handshakes.
	dialling := make(chan struct{}, setUpWidth)
	err := r.measure(func() error {
		defer func() { r.latencies.record(time.Since(r.began)) }()
		return each(ctx, r.Clients, r.Clients, func(stepCtx context.Context, host int) error {
			dialling <- struct{}{}
			c, err := r.dialNative()
			if err == nil {
				r.conns[host] = c
				_, err = c.LocalAddr(stepCtx)
			}
			if <-dialling; err != nil {
				return err
			}
			if leases[host], err = c.Grant(stepCtx, hostTTL); err != nil {
				return err
			}
			c.KeepAlive(ctx, leases[host]) // until the run's context ends
			if err := r.joinAndPass(stepCtx, c, host, leases[host]); err != nil {
				return fmt.Errorf("host %d: %w", host, err)
			}
			r.operations.Add(1)
			return nil
		})
	})
	if err != nil {
		return err
	}
	return each(ctx, r.Clients, r.Clients, func(ctx context.Context, host int) error {
		return r.conns[0].(nativeConn).Revoke(ctx, leases[host])
	})
}

func (r *run) joinAndPass(ctx context.Context, c nativeConn, host int, lease client.LeaseID) error {
	name := fmt.Sprint("host", host)
	response, err := c.Do(ctx,
		ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
			Id: "job", Lease: int64(lease),
			Settings: &pb.RunSettings{
				MinNodes: uint32(r.Clients), MaxNodes: uint32(r.Clients), LocalStore: true,
				JoinTimeoutMs: grace.Milliseconds(),
			},
			Offer: &pb.NodeOffer{Host: name, Address: "127.0.0.1", Port: 1, Ranks: uint32(r.RanksPerHost)},
		}}}))
	view := response.GetRendezvous().GetView()
	for err == nil && view.GetState() == pb.RunState_RUN_STATE_FORMING {
		await := &pb.AwaitView{Ref: view.GetRef(), AfterEpoch: view.GetEpoch()}
		response, err = c.Do(ctx, ops.RendezvousQuery(&pb.RendezvousQuery{
			Query: &pb.RendezvousQuery_AwaitView{AwaitView: await},
		}))
		view = response.GetRendezvous().GetView()
	}
	if err != nil {
		return err
	}
	place := view.GetAssignment()
	if place == nil {
		return errors.New("it was given no place in the round: " + view.GetOutcome())
	}
	arrival := &pb.ArriveAtBarrier{
		Name: "start", Size: place.GetWorldSize(), Host: name, Lease: int64(lease), Round: place.GetFence(),
	}
	for local := range uint32(r.RanksPerHost) {
		arrival.Ranks = append(arrival.Ranks, place.GetFirstRank()+local)
	}
	return c.pass(ctx, arrival)
}
