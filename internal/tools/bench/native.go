package bench

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

type nativeConn struct{ *client.Client }

func (r *run) dialNative() (nativeConn, error) {
	config := r.Client
	config.Endpoints = r.Endpoints
	config.FixedEndpoints = true // so that the load stays where it was put
	c, err := client.New(config)
	if err != nil {
		return nativeConn{}, err
	}
	return nativeConn{c.WithPrefix(r.Prefix)}, nil
}

func (c nativeConn) put(ctx context.Context, key string, value []byte) error {
	return c.Set(ctx, key, value)
}

func (c nativeConn) get(ctx context.Context, key string) ([]byte, error) {
	kv, err := c.Get(ctx, key)
	if errors.Is(err, client.ErrKeyNotFound) {
		return nil, nil
	}
	return kv.Value, err
}

func (c nativeConn) increment(ctx context.Context, key string) (int64, error) {
	return c.Add(ctx, key, 1)
}

func (c nativeConn) expect(ctx context.Context, key string) (func() error, error) {
	return func() error { return c.Wait(ctx, key) }, nil
}

func (c nativeConn) barrier(ctx context.Context, name string, rank, size int) (func() error, error) {
	return func() error {
		return c.pass(ctx, &pb.ArriveAtBarrier{Name: name, Size: uint32(size), Ranks: []uint32{uint32(rank)}})
	}, nil
}

func (c nativeConn) pass(ctx context.Context, arrival *pb.ArriveAtBarrier) error {
	arrive := &pb.RendezvousCommand{Command: &pb.RendezvousCommand_Arrive{Arrive: arrival}}
	if _, err := c.Do(ctx, ops.RendezvousCommand(arrive)); err != nil {
		return err
	}
	await := &pb.AwaitBarrier{Name: arrival.GetName(), Round: arrival.GetRound()}
	_, err := c.Do(ctx, ops.RendezvousQuery(&pb.RendezvousQuery{
		Query: &pb.RendezvousQuery_AwaitBarrier{AwaitBarrier: await},
	}))
	return err
}

func (c nativeConn) grant(ctx context.Context, ttl time.Duration) (int64, error) {
	lease, err := c.Grant(ctx, ttl)
	return int64(lease), err
}

func (c nativeConn) renew(ctx context.Context, leases []int64) ([]int64, error) {
	alive := slices.Clone(leases)
	err := each(ctx, len(leases), len(leases), func(ctx context.Context, i int) error {
		_, err := c.Renew(ctx, client.LeaseID(leases[i]))
		if errors.Is(err, client.ErrLeaseNotFound) {
			alive[i], err = 0, nil
		}
		return err
	})
	return slices.DeleteFunc(alive, func(lease int64) bool { return lease == 0 }), err
}

func (c nativeConn) clear(ctx context.Context) error {
	_, err := c.DeletePrefix(ctx, "")
	return err
}

func (c nativeConn) close() { _ = c.Close() }
