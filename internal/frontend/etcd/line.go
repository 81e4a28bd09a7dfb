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

// A lock or an election is a line of keys NAME/LEASE, with the lease in hex, in
// the order of their creation. clientv3's concurrency package keeps the same
// keys, so its users and these services exclude one another.

const (
	// defaultLineTTL is that of the lease made for a caller who brings none.
	defaultLineTTL = time.Minute
	// leavePatience bounds the work done for a caller who has given up.
	leavePatience = 5 * time.Second
)

// lineOf selects the keys that stand in line for a name.
func lineOf(name []byte) (key, end []byte) {
	return fmt.Appendf(nil, "%s/", name), fmt.Appendf(nil, "%s%c", name, '/'+1)
}

// firstInLine reads the holder of a name.
func firstInLine(name []byte) *pb.Op {
	key, end := lineOf(name)
	return ops.Range(&pb.RangeOp{Key: key, End: end, Limit: 1, SortBy: pb.RangeOp_SORT_BY_CREATE_REVISION})
}

func createdAt(key []byte, revision int64) []*pb.Compare {
	return []*pb.Compare{{Key: key, Target: &pb.Compare_CreateRevision{CreateRevision: revision}}}
}

// reachFront puts a lease in line, or finds it there, and waits until it is
// first. It returns the lease's key as of that revision, or nil if the key went
// meanwhile. On an error it takes back a key that it made, and no other: one that
// was there before may be a lock that the caller holds.
func (f *frontend) reachFront(ctx context.Context, sent proto.Message, name, value []byte, lease int64) (_ *pb.KeyValue, revision int64, err error) {
	callersLease := lease != 0
	if !callersLease {
		resp, err := f.call(ctx, ops.Grant(&pb.LeaseGrant{TtlMs: defaultLineTTL.Milliseconds()}))
		if err != nil {
			return nil, 0, err
		}
		lease = resp.GetLease().GetId()
	}
	key := fmt.Appendf(nil, "%s/%x", name, lease)
	// A caller who gives up during the write must still be taken out of the line.
	tidying, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(leavePatience, cancel) })()
	// A lease that is in line with this value already writes nothing.
	resp, err := f.write(tidying, sent, ops.Txn(&pb.Txn{
		Compares: []*pb.Compare{ops.ValueIs(key, value)},
		Success:  []*pb.Op{ops.Stat(key)},
		Failure:  []*pb.Op{ops.Put(key, value, lease), ops.Stat(key)},
	}))
	if err != nil {
		return nil, 0, err
	}
	results := resp.GetTxn().GetResults()
	own := ops.Found(results[len(results)-1])
	stands, revision, err := f.awaitFront(ctx, name, own)
	changed := !resp.GetTxn().GetSucceeded()
	if made := changed && own.GetVersion() == 1; made && err != nil {
		leave := &pb.Txn{Compares: createdAt(key, own.GetCreateRevision()), Success: []*pb.Op{ops.Delete(key)}}
		if callersLease {
			leave = unlessFirst(name, own, leave)
		}
		left, failure := f.do(tidying, ops.Txn(leave)) // failing that, it goes with its lease
		spared := callersLease && left.GetTxn().GetSucceeded()
		changed = failure != nil || spared
	}
	if changed && status.Code(err) == codes.Unavailable {
		err = errOutcomeUnknown // Unavailable would say that the call left no trace
	}
	if !stands {
		own = nil
	}
	return own, revision, err
}

// unlessFirst spares a key that has reached the front. This may run late, on a
// member that was paused, when a retry with the same lease holds the lock by that key.
func unlessFirst(name []byte, own *pb.KeyValue, txn *pb.Txn) *pb.Txn {
	key, end := lineOf(name)
	noneAhead := &pb.Compare{
		Key: key, End: end, Relation: pb.Compare_RELATION_GREATER,
		Target: &pb.Compare_CreateRevision{CreateRevision: own.GetCreateRevision() - 1},
	}
	return &pb.Txn{Compares: []*pb.Compare{noneAhead}, Failure: []*pb.Op{ops.Nested(txn)}}
}

// awaitFront watches only the key just ahead, so that a release wakes one waiter.
// Its own key is read together with the line, so nobody is told that it is first
// after its lease has run out.
func (f *frontend) awaitFront(ctx context.Context, name []byte, own *pb.KeyValue) (stands bool, revision int64, err error) {
	key, end := lineOf(name)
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

// follow visits the events after a revision, until visit is done or history has
// moved on without them. Either way the caller is to read again.
func (f *frontend) follow(ctx context.Context, key, end []byte, after int64, visit func(*pb.Event) (done bool, err error)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watch := f.backend.OpenWatch(ctx, &pb.WatchRequest{Key: key, End: end, StartRevision: after + 1, Credential: auth.Credential(ctx)})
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
	return &recipepb.Header{ClusterId: h.GetClusterId(), MemberId: h.GetMemberId(), Revision: revision, RaftTerm: h.GetRaftTerm()}
}
