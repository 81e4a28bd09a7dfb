package client

import (
	"context"
	"math"
	"os"
	"time"

	"github.com/muster/muster/internal/api/barrier"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Arrival is one caller's part in a barrier.
type Arrival struct {
	// Size is how many ranks the barrier waits for. All callers must agree.
	Size int
	// Ranks are those that the caller arrives for, from 0 to Size-1. A launcher
	// that arrives for all its host's ranks fetches the gathered values only once.
	Ranks []int
	// Values is empty, or has one value for each of Ranks.
	Values [][]byte
	// Host names the caller in errors. By default it is this host's name.
	Host string
	// Lease, unless zero, fails the barrier for everyone if it expires before the
	// barrier opens. Revoking it does not undo the arrival.
	Lease LeaseID
}

// AbsentError is the error of a barrier that timed out. It matches ErrTimeout.
type AbsentError struct {
	// Absent lists every rank that had not arrived, in order.
	Absent []AbsentRanks
	cause  error
}

// Error names the absent ranks.
func (e *AbsentError) Error() string { return e.cause.Error() }

// Unwrap returns the timeout.
func (e *AbsentError) Unwrap() error { return e.cause }

// AbsentRanks is a range of ranks, both ends included.
type AbsentRanks struct {
	First, Last int
	// Host is known only in a round's barrier. With it comes the time since that
	// host's last heartbeat, or that its lease is lost.
	Host   string
	Silent time.Duration
	Lost   bool
}

// Barrier arrives at the barrier with this name below the client's prefix, and
// returns once all its ranks have. It is safe to repeat, from another process
// too: a rank counts once, and a barrier stays open.
//
// At ctx's deadline it takes up to five more seconds to return an *AbsentError,
// and the arrival still counts. If a caller's lease expires it returns ErrFenced.
//
// On a view from WithFence the barrier belongs to that round: it fails when a
// member is lost, goes when the round ends, and knows the hosts of the absent ranks.
func (c *Client) Barrier(ctx context.Context, name string, arrival Arrival) error {
	_, err := c.pass(ctx, name, arrival, false)
	return err
}

// Gather is Barrier, and also returns every rank's value, in order of rank.
func (c *Client) Gather(ctx context.Context, name string, arrival Arrival) ([][]byte, error) {
	return c.pass(ctx, name, arrival, true)
}

// DeleteBarrier frees a barrier's name for another use. Those who still wait at
// it get ErrNotFound. A missing barrier is no error.
func (c *Client) DeleteBarrier(ctx context.Context, name string) error {
	_, err := c.Do(ctx, ops.DeleteBarrier(name))
	return err
}

func (c *Client) pass(ctx context.Context, name string, arrival Arrival, gather bool) ([][]byte, error) {
	if arrival.Size < 1 || int64(arrival.Size) > math.MaxUint32 {
		return nil, pb.Errorf(pb.Code_CODE_INVALID, "barrier %q cannot have size %d", name, arrival.Size)
	}
	sent := &pb.ArriveAtBarrier{
		Name: name, Size: uint32(arrival.Size), Values: arrival.Values, Host: arrival.Host, Lease: int64(arrival.Lease),
		Round: c.fence,
	}
	for _, rank := range arrival.Ranks {
		if rank < 0 || rank >= arrival.Size {
			return nil, pb.Errorf(pb.Code_CODE_INVALID,
				"barrier %q has no rank %d: its ranks are from 0 to %d", name, rank, arrival.Size-1)
		}
		sent.Ranks = append(sent.Ranks, uint32(rank))
	}
	if sent.Host == "" {
		sent.Host, _ = os.Hostname() // it is only for messages
	}
	state, err := barrier.Pass(ctx, c, nil, sent, gather)
	if absent := state.GetAbsent(); len(absent) > 0 {
		return nil, &AbsentError{convertAll(absent, absentRanksOf), err}
	}
	return state.GetValues(), err
}

func absentRanksOf(absent *pb.AbsentRanks) AbsentRanks {
	return AbsentRanks{
		First: int(absent.GetFirst()), Last: int(absent.GetLast()),
		Host: absent.GetHost(), Silent: time.Duration(absent.GetSilentMs()) * time.Millisecond, Lost: absent.GetLost(),
	}
}
