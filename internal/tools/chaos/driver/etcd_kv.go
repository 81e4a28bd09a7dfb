package driver

import (
	"cmp"
	"context"
	"fmt"

	etcd "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

var etcdRelations = map[pb.Compare_Relation]etcd.Compare_CompareResult{
	pb.Compare_RELATION_EQUAL:     etcd.Compare_EQUAL,
	pb.Compare_RELATION_NOT_EQUAL: etcd.Compare_NOT_EQUAL,
	pb.Compare_RELATION_LESS:      etcd.Compare_LESS,
	pb.Compare_RELATION_GREATER:   etcd.Compare_GREATER,
}

// etcdScope translates the keys below one prefix.
type etcdScope struct{ keyrange.Scope }

// run sends a single op through its own RPC, as users do, and anything else as a Txn.
func (s etcdScope) run(ctx context.Context, kv etcd.KVClient, txn *pb.Txn) (*pb.Response, error) {
	sent := s.txn(txn)
	var lone *etcd.RequestOp
	if len(sent.GetCompare()) == 0 && len(sent.GetSuccess()) == 1 {
		lone = sent.GetSuccess()[0]
	}
	answer := func(header *etcd.ResponseHeader, result *pb.OpResult) *pb.Response {
		return &pb.Response{
			Revision: header.GetRevision(), Txn: &pb.TxnResult{Succeeded: true, Results: []*pb.OpResult{result}},
		}
	}
	switch op := lone.GetRequest().(type) {
	case *etcd.RequestOp_RequestRange:
		got, err := kv.Range(ctx, op.RequestRange)
		return answer(got.GetHeader(), s.rangeResult(got)), err
	case *etcd.RequestOp_RequestPut:
		got, err := kv.Put(ctx, op.RequestPut)
		return answer(got.GetHeader(), &pb.OpResult{}), err
	case *etcd.RequestOp_RequestDeleteRange:
		got, err := kv.DeleteRange(ctx, op.RequestDeleteRange)
		return answer(got.GetHeader(), &pb.OpResult{Count: got.GetDeleted()}), err
	default:
		got, err := kv.Txn(ctx, sent)
		return &pb.Response{Revision: got.GetHeader().GetRevision(), Txn: s.txnResult(got)}, err
	}
}

func (s etcdScope) span(key, end []byte) (etcdKey, etcdEnd []byte) {
	r := s.Range(key, end)
	if r.Single {
		return []byte(r.Start), nil
	}
	return []byte(cmp.Or(r.Start, "\x00")), []byte(cmp.Or(r.End, "\x00"))
}

func (s etcdScope) txn(txn *pb.Txn) *etcd.TxnRequest {
	return &etcd.TxnRequest{
		Compare: lists.Map(txn.GetCompares(), s.compare),
		Success: lists.Map(txn.GetSuccess(), s.op),
		Failure: lists.Map(txn.GetFailure(), s.op),
	}
}

func (s etcdScope) compare(compare *pb.Compare) *etcd.Compare {
	sent := &etcd.Compare{Key: []byte(s.Key(compare.GetKey())), Result: etcdRelations[compare.GetRelation()]}
	switch target := compare.GetTarget().(type) {
	case *pb.Compare_Value:
		sent.Target, sent.TargetUnion = etcd.Compare_VALUE, &etcd.Compare_Value{Value: target.Value}
	case *pb.Compare_Version:
		sent.Target, sent.TargetUnion = etcd.Compare_VERSION, &etcd.Compare_Version{Version: target.Version}
	case *pb.Compare_Lease:
		sent.Target, sent.TargetUnion = etcd.Compare_LEASE, &etcd.Compare_Lease{Lease: target.Lease}
	default:
		panic(fmt.Sprintf("no translation of the compare %T", target))
	}
	return sent
}

func (s etcdScope) op(op *pb.Op) *etcd.RequestOp {
	switch op := op.GetOp().(type) {
	case *pb.Op_Range:
		read := &etcd.RangeRequest{
			Limit: op.Range.GetLimit(), Revision: op.Range.GetRevision(), KeysOnly: op.Range.GetKeysOnly(),
			CountOnly: op.Range.GetCountOnly(),
		}
		read.Key, read.RangeEnd = s.span(op.Range.GetKey(), op.Range.GetEnd())
		return &etcd.RequestOp{Request: &etcd.RequestOp_RequestRange{RequestRange: read}}
	case *pb.Op_Put:
		put := &etcd.PutRequest{Key: []byte(s.Key(op.Put.GetKey())), Value: op.Put.GetValue(), Lease: op.Put.GetLease()}
		return &etcd.RequestOp{Request: &etcd.RequestOp_RequestPut{RequestPut: put}}
	case *pb.Op_Delete:
		key, end := s.span(op.Delete.GetKey(), op.Delete.GetEnd())
		return &etcd.RequestOp{Request: &etcd.RequestOp_RequestDeleteRange{
			RequestDeleteRange: &etcd.DeleteRangeRequest{Key: key, RangeEnd: end},
		}}
	case *pb.Op_Txn:
		return &etcd.RequestOp{Request: &etcd.RequestOp_RequestTxn{RequestTxn: s.txn(op.Txn)}}
	default:
		panic(fmt.Sprintf("etcd has no operation %T", op))
	}
}

func (s etcdScope) txnResult(got *etcd.TxnResponse) *pb.TxnResult {
	return &pb.TxnResult{Succeeded: got.GetSucceeded(),
		Results: lists.Map(got.GetResponses(), func(op *etcd.ResponseOp) *pb.OpResult {
			switch {
			case op.GetResponseRange() != nil:
				return s.rangeResult(op.GetResponseRange())
			case op.GetResponseTxn() != nil:
				return &pb.OpResult{Txn: s.txnResult(op.GetResponseTxn())}
			default:
				return &pb.OpResult{Count: op.GetResponseDeleteRange().GetDeleted()}
			}
		})}
}

func (s etcdScope) rangeResult(got *etcd.RangeResponse) *pb.OpResult {
	return &pb.OpResult{Kvs: lists.Map(got.GetKvs(), s.keyValue), Count: got.GetCount(), More: got.GetMore()}
}

func (s etcdScope) keyValue(kv *mvccpb.KeyValue) *pb.KeyValue {
	return &pb.KeyValue{
		Key: s.Relative(string(kv.GetKey())), Value: kv.GetValue(), Lease: kv.GetLease(),
		CreateRevision: kv.GetCreateRevision(), ModRevision: kv.GetModRevision(), Version: kv.GetVersion(),
	}
}
