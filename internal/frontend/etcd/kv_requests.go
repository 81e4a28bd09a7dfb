package etcd

import (
	"slices"

	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// These functions validate a request, with the checks in etcd's order, and convert it to a native one. Keys and values
// are shared, not copied.

var sortTargets = map[etcdpb.RangeRequest_SortTarget]pb.RangeOp_SortBy{
	etcdpb.RangeRequest_KEY:     pb.RangeOp_SORT_BY_KEY,
	etcdpb.RangeRequest_VERSION: pb.RangeOp_SORT_BY_VERSION,
	etcdpb.RangeRequest_CREATE:  pb.RangeOp_SORT_BY_CREATE_REVISION,
	etcdpb.RangeRequest_MOD:     pb.RangeOp_SORT_BY_MOD_REVISION,
	etcdpb.RangeRequest_VALUE:   pb.RangeOp_SORT_BY_VALUE,
}

var relations = map[etcdpb.Compare_CompareResult]pb.Compare_Relation{
	etcdpb.Compare_EQUAL:     pb.Compare_RELATION_EQUAL,
	etcdpb.Compare_NOT_EQUAL: pb.Compare_RELATION_NOT_EQUAL,
	etcdpb.Compare_LESS:      pb.Compare_RELATION_LESS,
	etcdpb.Compare_GREATER:   pb.Compare_RELATION_GREATER,
}

func rangeOp(r *etcdpb.RangeRequest) (*pb.Op, error) {
	sortBy, known := sortTargets[r.GetSortTarget()]
	switch {
	case len(r.GetKey()) == 0:
		return nil, rpctypes.ErrGRPCEmptyKey
	case !known, r.GetSortOrder() < etcdpb.RangeRequest_NONE,
		r.GetSortOrder() > etcdpb.RangeRequest_DESCEND:
		return nil, rpctypes.ErrGRPCInvalidSortOption
	}
	return ops.Range(&pb.RangeOp{
		Key: r.GetKey(), End: r.GetRangeEnd(), Limit: r.GetLimit(), Revision: r.GetRevision(),
		KeysOnly: r.GetKeysOnly(), CountOnly: r.GetCountOnly(),
		SortBy: sortBy, Descending: r.GetSortOrder() == etcdpb.RangeRequest_DESCEND,
		MinModRevision: r.GetMinModRevision(), MaxModRevision: r.GetMaxModRevision(),
		MinCreateRevision: r.GetMinCreateRevision(), MaxCreateRevision: r.GetMaxCreateRevision(),
	}), nil
}

func putOp(r *etcdpb.PutRequest) (*pb.Op, error) {
	switch {
	case len(r.GetKey()) == 0:
		return nil, rpctypes.ErrGRPCEmptyKey
	case r.GetIgnoreValue() && len(r.GetValue()) > 0:
		return nil, rpctypes.ErrGRPCValueProvided
	case r.GetIgnoreLease() && r.GetLease() != 0:
		return nil, rpctypes.ErrGRPCLeaseProvided
	}
	return &pb.Op{Op: &pb.Op_Put{Put: &pb.PutOp{
		Key: r.GetKey(), Value: r.GetValue(), Lease: r.GetLease(),
		ReturnPrevious: r.GetPrevKv(), KeepValue: r.GetIgnoreValue(), KeepLease: r.GetIgnoreLease(),
	}}}, nil
}

func deleteOp(r *etcdpb.DeleteRangeRequest) (*pb.Op, error) {
	if len(r.GetKey()) == 0 {
		return nil, rpctypes.ErrGRPCEmptyKey
	}
	return &pb.Op{Op: &pb.Op_Delete{Delete: &pb.DeleteOp{
		Key: r.GetKey(), End: r.GetRangeEnd(), ReturnPrevious: r.GetPrevKv(),
	}}}, nil
}

// nativeTxn limits each list to allowed entries. A nested transaction gets what the longest list leaves over.
func nativeTxn(r *etcdpb.TxnRequest, allowed int) (_ *pb.Txn, err error) {
	if allowed -= max(len(r.GetCompare()), len(r.GetSuccess()), len(r.GetFailure())); allowed < 0 {
		return nil, rpctypes.ErrGRPCTooManyOps
	}
	txn := &pb.Txn{Compares: make([]*pb.Compare, len(r.GetCompare()))}
	for i, compare := range r.GetCompare() {
		if txn.Compares[i], err = nativeCompare(compare); err != nil {
			return nil, err
		}
	}
	if txn.Success, err = nativeBranch(r.GetSuccess(), allowed); err != nil {
		return nil, err
	}
	txn.Failure, err = nativeBranch(r.GetFailure(), allowed)
	return txn, err
}

func nativeBranch(requests []*etcdpb.RequestOp, allowed int) (_ []*pb.Op, err error) {
	branch := make([]*pb.Op, len(requests))
	for i, r := range requests {
		if branch[i], err = nativeOp(r, allowed); err != nil {
			return nil, err
		}
	}
	return branch, nil
}

func nativeOp(r *etcdpb.RequestOp, allowed int) (*pb.Op, error) {
	switch r := r.GetRequest().(type) {
	case *etcdpb.RequestOp_RequestRange:
		return rangeOp(r.RequestRange)
	case *etcdpb.RequestOp_RequestPut:
		return putOp(r.RequestPut)
	case *etcdpb.RequestOp_RequestDeleteRange:
		return deleteOp(r.RequestDeleteRange)
	case *etcdpb.RequestOp_RequestTxn:
		txn, err := nativeTxn(r.RequestTxn, allowed)
		return ops.Nested(txn), err
	default:
		return nil, rpctypes.ErrGRPCKeyNotFound
	}
}

// nativeCompare uses the operand that matches the target. If the client set a different one, the operand is zero.
func nativeCompare(c *etcdpb.Compare) (*pb.Compare, error) {
	if len(c.GetKey()) == 0 {
		return nil, rpctypes.ErrGRPCEmptyKey
	}
	relation, known := relations[c.GetResult()]
	if !known {
		return nil, status.Errorf(codes.InvalidArgument, "muster: %d is not a known compare result", c.GetResult())
	}
	compare := &pb.Compare{Key: c.GetKey(), End: c.GetRangeEnd(), Relation: relation}
	switch c.GetTarget() {
	case etcdpb.Compare_VERSION:
		compare.Target = &pb.Compare_Version{Version: c.GetVersion()}
	case etcdpb.Compare_CREATE:
		compare.Target = &pb.Compare_CreateRevision{CreateRevision: c.GetCreateRevision()}
	case etcdpb.Compare_MOD:
		compare.Target = &pb.Compare_ModRevision{ModRevision: c.GetModRevision()}
	case etcdpb.Compare_VALUE:
		compare.Target = &pb.Compare_Value{Value: c.GetValue()}
	case etcdpb.Compare_LEASE:
		compare.Target = &pb.Compare_Lease{Lease: c.GetLease()}
	default:
		return nil, status.Errorf(codes.InvalidArgument, "muster: %d is not a known compare target", c.GetTarget())
	}
	return compare, nil
}

// serializable reports whether a transaction has reads, and all allow stale answers.
func serializable(r *etcdpb.TxnRequest) bool {
	all := slices.Concat(r.GetSuccess(), r.GetFailure())
	strict := func(op *etcdpb.RequestOp) bool { return !op.GetRequestRange().GetSerializable() }
	return len(all) > 0 && !slices.ContainsFunc(all, strict)
}
