package ops

import (
	pb "github.com/muster/muster/proto/muster/v1"
)

// Txn is the request that runs txn.
func Txn(txn *pb.Txn) *pb.Request { return &pb.Request{Body: &pb.Request_Txn{Txn: txn}} }

// Batch is the request that runs steps as one, unconditionally.
func Batch(steps ...*pb.Op) *pb.Request { return Txn(&pb.Txn{Success: steps}) }

// Wait is the request that waits for keys.
func Wait(wait *pb.Wait) *pb.Request { return &pb.Request{Body: &pb.Request_Wait{Wait: wait}} }

// Grant is the request for a new lease.
func Grant(grant *pb.LeaseGrant) *pb.Request {
	return &pb.Request{Body: &pb.Request_LeaseGrant{LeaseGrant: grant}}
}

// Renew is the request that gives a lease its full time again.
func Renew(lease int64) *pb.Request {
	return &pb.Request{Body: &pb.Request_LeaseRenew{LeaseRenew: &pb.LeaseRenew{Id: lease}}}
}

// Revoke is the request that ends a lease.
func Revoke(lease int64) *pb.Request {
	return &pb.Request{Body: &pb.Request_LeaseRevoke{LeaseRevoke: &pb.LeaseRevoke{Id: lease}}}
}

// Abandon is Revoke for a holder that has failed: the lease's keys count as lost.
func Abandon(lease int64) *pb.Request {
	return &pb.Request{Body: &pb.Request_LeaseRevoke{LeaseRevoke: &pb.LeaseRevoke{Id: lease, Abandon: true}}}
}

// Status is the request for a member's view of the cluster.
func Status(query *pb.GetStatus) *pb.Request {
	return &pb.Request{Body: &pb.Request_GetStatus{GetStatus: query}}
}

// First returns the result of a transaction's first step; nil if it had none.
func First(resp *pb.Response) *pb.OpResult { return first(resp.GetTxn().GetResults()) }

// Found returns the key that a Get or Stat read; nil if it is missing.
func Found(result *pb.OpResult) *pb.KeyValue { return first(result.GetKvs()) }

// Awaited returns the first key of a wait that asked for values.
func Awaited(resp *pb.Response) *pb.KeyValue { return first(resp.GetWait().GetKvs()) }

func first[T any](list []*T) *T {
	if len(list) == 0 {
		return nil
	}
	return list[0]
}

// NotFound is the error for a key that had to exist.
func NotFound(key []byte) error {
	return pb.Errorf(pb.Code_CODE_KEY_NOT_FOUND, "there is no key %.256q", key)
}

// CompareAndSet writes the compared key if expect holds; see Swapped.
func CompareAndSet(expect *pb.Compare, value []byte, lease int64) *pb.Request {
	key := expect.GetKey()
	return Txn(&pb.Txn{
		Compares: []*pb.Compare{expect},
		Success:  []*pb.Op{Put(key, value, lease), Stat(key)},
		Failure:  []*pb.Op{Get(key)},
	})
}

// Swapped reads the response to a CompareAndSet of value. current is the key as
// the call left it; nil if it is missing.
func Swapped(resp *pb.Response, value []byte) (current *pb.KeyValue, swapped bool) {
	if !resp.GetTxn().GetSucceeded() {
		return Found(First(resp)), false
	}
	// The caller has the value, so it was neither sent back nor kept for a retry.
	stat := Found(resp.GetTxn().GetResults()[1])
	return &pb.KeyValue{
		Key:            stat.GetKey(),
		Value:          value,
		CreateRevision: stat.GetCreateRevision(),
		ModRevision:    stat.GetModRevision(),
		Version:        stat.GetVersion(),
		Lease:          stat.GetLease(),
	}, true
}
