package etcd

import (
	"iter"

	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

func keyValue(kv *pb.KeyValue) *mvccpb.KeyValue {
	if kv == nil {
		return nil
	}
	return &mvccpb.KeyValue{
		Key: kv.GetKey(), Value: kv.GetValue(), Lease: kv.GetLease(),
		CreateRevision: kv.GetCreateRevision(), ModRevision: kv.GetModRevision(), Version: kv.GetVersion(),
	}
}

// rangedKeyValues leaves the lease out where etcd 3.7 does.
func rangedKeyValues(r *etcdpb.RangeRequest, kvs []*pb.KeyValue) []*mvccpb.KeyValue {
	converted := lists.Map(kvs, keyValue)
	if r.GetKeysOnly() && r.GetSortTarget() != etcdpb.RangeRequest_VALUE {
		for _, kv := range converted {
			kv.Lease = 0
		}
	}
	return converted
}

func rangeResponse(header *etcdpb.ResponseHeader, r *etcdpb.RangeRequest, result *pb.OpResult) *etcdpb.RangeResponse {
	return &etcdpb.RangeResponse{
		Header: header, Kvs: rangedKeyValues(r, result.GetKvs()), More: result.GetMore(), Count: result.GetCount(),
	}
}

func putResponse(header *etcdpb.ResponseHeader, result *pb.OpResult) *etcdpb.PutResponse {
	return &etcdpb.PutResponse{Header: header, PrevKv: keyValue(ops.Found(result))}
}

func deleteResponse(header *etcdpb.ResponseHeader, result *pb.OpResult) *etcdpb.DeleteRangeResponse {
	return &etcdpb.DeleteRangeResponse{
		Header: header, Deleted: result.GetCount(), PrevKvs: lists.Map(result.GetKvs(), keyValue),
	}
}

func txnResponse(header *etcdpb.ResponseHeader, r *etcdpb.TxnRequest, result *pb.TxnResult) *etcdpb.TxnResponse {
	branch := r.GetFailure()
	if result.GetSucceeded() {
		branch = r.GetSuccess()
	}
	responses := make([]*etcdpb.ResponseOp, len(branch))
	for i, op := range branch {
		responses[i] = opResponse(op, result.GetResults()[i])
	}
	return &etcdpb.TxnResponse{Header: header, Succeeded: result.GetSucceeded(), Responses: responses}
}

// opResponse builds an op's response. Its header has only the revision, or is empty for a nested transaction.
func opResponse(op *etcdpb.RequestOp, result *pb.OpResult) *etcdpb.ResponseOp {
	header := &etcdpb.ResponseHeader{Revision: result.GetRevision()}
	response := &etcdpb.ResponseOp{}
	switch op := op.GetRequest().(type) {
	case *etcdpb.RequestOp_RequestRange:
		response.Response = &etcdpb.ResponseOp_ResponseRange{
			ResponseRange: rangeResponse(header, op.RequestRange, result),
		}
	case *etcdpb.RequestOp_RequestPut:
		response.Response = &etcdpb.ResponseOp_ResponsePut{ResponsePut: putResponse(header, result)}
	case *etcdpb.RequestOp_RequestDeleteRange:
		response.Response = &etcdpb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: deleteResponse(header, result)}
	case *etcdpb.RequestOp_RequestTxn:
		header.Revision = 0
		response.Response = &etcdpb.ResponseOp_ResponseTxn{
			ResponseTxn: txnResponse(header, op.RequestTxn, result.GetTxn()),
		}
	}
	return response
}

// partsOf splits messages into batches of at most limit bytes. A larger message gets a batch of its own.
func partsOf[M proto.Message](messages []M, limit int) iter.Seq[[]M] {
	const framing = 8
	return func(yield func([]M) bool) {
		start, total := 0, 0
		for i, message := range messages {
			size := proto.Size(message) + framing
			if total += size; total > limit && i > start {
				if !yield(messages[start:i]) {
					return
				}
				start, total = i, size
			}
		}
		if start < len(messages) {
			yield(messages[start:])
		}
	}
}
