package etcd

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	recipepb "github.com/muster/muster/proto/etcd"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A lock or an election is a queue of keys NAME/LEASE, with the lease in hex, ordered by create revision. clientv3's
// concurrency package uses the same keys, so its users and these services exclude one another.

const (
	// defaultLockTTL is the TTL of the lease that is granted for a caller that gives none.
	defaultLockTTL = time.Minute
	// cleanupTimeout limits the cleanup after a caller has given up.
	cleanupTimeout = 5 * time.Second
)

// queueRange returns the range of the keys that are queued for a name.
func queueRange(name []byte) (key, end []byte) {
	return fmt.Appendf(nil, "%s/", name), fmt.Appendf(nil, "%s%c", name, '/'+1)
}

// firstInQueue reads the key that holds a lock or leads an election.
func firstInQueue(name []byte) *pb.Op {
	key, end := queueRange(name)
	return ops.Range(&pb.RangeOp{Key: key, End: end, Limit: 1, SortBy: pb.RangeOp_SORT_BY_CREATE_REVISION})
}

func createdAt(key []byte, revision int64) []*pb.Compare {
	return []*pb.Compare{{Key: key, Target: &pb.Compare_CreateRevision{CreateRevision: revision}}}
}

// acquire adds a lease to the queue, unless it is already there, and waits until it is first. It returns the lease's
// key as of that revision, or nil if the key was deleted meanwhile. On an error it deletes the key only if this call
// created it, because an existing key may be a lock that the caller holds.
func (f *frontend) acquire(ctx context.Context, sent proto.Message, name, value []byte,
	lease int64) (_ *pb.KeyValue, revision int64, err error) {
	callersLease := lease != 0
	if !callersLease {
		resp, err := f.call(ctx, ops.Grant(&pb.LeaseGrant{TtlMs: defaultLockTTL.Milliseconds()}))
		if err != nil {
			return nil, 0, err
		}
		lease = resp.GetLease().GetId()
	}
	key := fmt.Appendf(nil, "%s/%x", name, lease)
	// A caller that gives up during the write must still be removed from the queue.
	cleanupCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(cleanupTimeout, cancel) })()
	// If the lease is already queued with this value, write nothing.
	resp, err := f.write(cleanupCtx, sent, ops.Txn(&pb.Txn{
		Compares: []*pb.Compare{ops.ValueIs(key, value)},
		Success:  []*pb.Op{ops.Stat(key)},
		Failure:  []*pb.Op{ops.Put(key, value, lease), ops.Stat(key)},
	}))
	if err != nil {
		return nil, 0, err
	}
	results := resp.GetTxn().GetResults()
	own := ops.Found(results[len(results)-1])
	exists, revision, err := f.awaitFirst(ctx, name, own)
	changed := !resp.GetTxn().GetSucceeded()
	if made := changed && own.GetVersion() == 1; made && err != nil {
		leave := &pb.Txn{Compares: createdAt(key, own.GetCreateRevision()), Success: []*pb.Op{ops.Delete(key)}}
		if callersLease {
			leave = unlessFirst(name, own, leave)
		}
		left, failure := f.do(cleanupCtx, ops.Txn(leave)) // if this fails, the key expires with its lease
		spared := callersLease && left.GetTxn().GetSucceeded()
		changed = failure != nil || spared
	}
	if changed && status.Code(err) == codes.Unavailable {
		err = errOutcomeUnknown // Unavailable would imply that the call had no effect
	}
	if !exists {
		own = nil
	}
	return own, revision, err
}

// unlessFirst runs txn only if the key is not first in the queue. The cleanup may run late, on a member that was
// paused, when a retry with the same lease already holds the lock through that key.
func unlessFirst(name []byte, own *pb.KeyValue, txn *pb.Txn) *pb.Txn {
	key, end := queueRange(name)
	noneAhead := &pb.Compare{
		Key: key, End: end, Relation: pb.Compare_RELATION_GREATER,
		Target: &pb.Compare_CreateRevision{CreateRevision: own.GetCreateRevision() - 1},
	}
	return &pb.Txn{Compares: []*pb.Compare{noneAhead}, Failure: []*pb.Op{ops.Nested(txn)}}
}

// awaitFirst waits until own is first in the queue. It watches only the key just ahead, so that a release wakes one
// waiter. It reads own and the queue atomically, so a caller whose lease has expired is never told that it is first.
func (f *frontend) awaitFirst(ctx context.Context, name []byte,
	own *pb.KeyValue) (exists bool, revision int64, err error) {
	key, end := queueRange(name)
	for {
		resp, err := f.do(ctx, ops.Txn(&pb.Txn{
			Compares: createdAt(own.GetKey(), own.GetCreateRevision()),
			Success: []*pb.Op{ops.Range(&pb.RangeOp{
				Key: key, End: end, Limit: 1, KeysOnly: true, MaxCreateRevision: own.GetCreateRevision() - 1,
				SortBy: pb.RangeOp_SORT_BY_CREATE_REVISION, Descending: true,
			})},
		}))
		ahead := ops.Found(ops.First(resp))
		if ahead == nil {
			return resp.GetTxn().GetSucceeded(), resp.GetRevision(), err
		}
		deleted := func(event *pb.Event) (bool, error) { return event.GetDeleted(), nil }
		if err := f.follow(ctx, ahead.GetKey(), nil, resp.GetRevision(), deleted); err != nil {
			return false, 0, err
		}
	}
}

// follow visits the events after a revision, until visit is done or the events have been compacted. In both cases the
// caller must read again.
func (f *frontend) follow(ctx context.Context, key, end []byte, after int64,
	visit func(*pb.Event) (done bool, err error)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watch := f.backend.OpenWatch(ctx, &pb.WatchRequest{
		Key: key, End: end, StartRevision: after + 1, Credential: auth.Credential(ctx),
	})
	for {
		response, err := watch.Recv()
		if err = toStatus(err); errors.Is(err, rpctypes.ErrGRPCCompacted) {
			return nil
		} else if err != nil {
			return err
		}
		for _, event := range response.GetEvents() {
			if done, err := visit(event); done || err != nil {
				return err
			}
		}
	}
}

func (f *frontend) recipeHeader(revision int64) *recipepb.Header {
	h := f.header(revision)
	return &recipepb.Header{
		ClusterId: h.GetClusterId(), MemberId: h.GetMemberId(), Revision: revision, RaftTerm: h.GetRaftTerm(),
	}
}
