package check

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// store is the sequential model of one prefix. It shares no code with the real store. It has no revisions, which span
// prefixes, and no time: a lease lasts until it is revoked.
type store struct {
	keys   map[string]entry
	queues map[string][]string
	leases map[int64]bool
}

type entry struct {
	value          string
	version, lease int64
}

const (
	accepted = pb.Code_CODE_UNSPECIFIED
	// blocked is the model's answer to a wait that cannot return yet.
	blocked = pb.Code_CODE_RETRY
)

func newStore() store { return store{map[string]entry{}, map[string][]string{}, map[int64]bool{}} }

func (s store) equal(other store) bool {
	return maps.Equal(s.keys, other.keys) && maps.Equal(s.leases, other.leases) &&
		maps.EqualFunc(s.queues, other.queues, slices.Equal)
}

// step returns the store after o's request, and the answer to it. s is not changed.
func (s store) step(o Operation) (store, string) {
	next := store{maps.Clone(s.keys), maps.Clone(s.queues), maps.Clone(s.leases)}
	response, refusal := next.apply(o.Request, s)
	if refusal != accepted {
		next = s
	} else if o.Terse {
		abridge(o.Request.GetTxn(), response.GetTxn())
	}
	return next, describe(response, refusal)
}

// abridge removes the fields that a terse response lacks.
func abridge(txn *pb.Txn, answer *pb.TxnResult) {
	for i, result := range answer.GetResults() {
		for _, kv := range result.GetKvs() {
			kv.Version, kv.Lease = 0, 0
		}
		if op := branchTaken(txn, answer)[i]; op.GetDelete() == nil && op.GetQueueLength() == nil {
			result.Count = 0
		}
	}
}

func branchTaken(txn *pb.Txn, answer *pb.TxnResult) []*pb.Op {
	if answer.GetSucceeded() {
		return txn.GetSuccess()
	}
	return txn.GetFailure()
}

func (s store) apply(req *pb.Request, before store) (*pb.Response, pb.Code) {
	switch body := req.GetBody().(type) {
	case *pb.Request_Txn:
		result, refusal := s.txn(body.Txn, before)
		return &pb.Response{Txn: result}, refusal
	case *pb.Request_Wait:
		return s.wait(body.Wait)
	case *pb.Request_LeaseGrant:
		if s.leases[body.LeaseGrant.GetId()] {
			return nil, pb.Code_CODE_LEASE_EXISTS
		}
		s.leases[body.LeaseGrant.GetId()] = true
		return nil, accepted
	case *pb.Request_LeaseRenew:
		return nil, s.needLease(body.LeaseRenew.GetId())
	case *pb.Request_LeaseRevoke:
		id := body.LeaseRevoke.GetId()
		delete(s.leases, id)
		maps.DeleteFunc(s.keys, func(_ string, e entry) bool { return e.lease == id })
		return nil, before.needLease(id)
	default:
		panic(fmt.Sprintf("the model has no request %T", body))
	}
}

func (s store) needLease(id int64) pb.Code {
	if !s.leases[id] {
		return pb.Code_CODE_LEASE_NOT_FOUND
	}
	return accepted
}

// wait takes one key: see splitWait.
func (s store) wait(wait *pb.Wait) (*pb.Response, pb.Code) {
	key := string(wait.GetKeys()[0])
	if _, ok := s.keys[key]; !ok {
		return nil, blocked
	}
	result := &pb.WaitResult{}
	if wait.GetReturnValues() {
		result.Kvs = []*pb.KeyValue{s.keyValue(key)}
	}
	return &pb.Response{Wait: result}, accepted
}

func (s store) txn(txn *pb.Txn, before store) (*pb.TxnResult, pb.Code) {
	result := &pb.TxnResult{Succeeded: !slices.ContainsFunc(txn.GetCompares(), before.fails)}
	for _, op := range branchTaken(txn, result) {
		opResult, refusal := s.op(op, before)
		if refusal != accepted {
			return nil, refusal
		}
		result.Results = append(result.Results, opResult)
	}
	return result, accepted
}

func (s store) fails(compare *pb.Compare) bool {
	e, exists := s.keys[string(compare.GetKey())]
	var order int
	switch target := compare.GetTarget().(type) {
	case *pb.Compare_Value:
		if !exists {
			return true
		}
		order = cmp.Compare(e.value, string(target.Value))
	case *pb.Compare_Version:
		order = cmp.Compare(e.version, target.Version)
	case *pb.Compare_Lease:
		order = cmp.Compare(e.lease, target.Lease)
	default:
		panic(fmt.Sprintf("the model has no compare %T", target))
	}
	switch compare.GetRelation() {
	case pb.Compare_RELATION_NOT_EQUAL:
		return order == 0
	case pb.Compare_RELATION_LESS:
		return order >= 0
	case pb.Compare_RELATION_GREATER:
		return order <= 0
	default:
		return order != 0
	}
}

func (s store) op(op *pb.Op, before store) (*pb.OpResult, pb.Code) {
	switch op := op.GetOp().(type) {
	case *pb.Op_Range:
		return s.read(op.Range), accepted
	case *pb.Op_Put:
		key, lease := string(op.Put.GetKey()), op.Put.GetLease()
		if lease != 0 && !s.leases[lease] {
			return nil, pb.Code_CODE_LEASE_NOT_FOUND
		}
		s.write(key, string(op.Put.GetValue()), lease)
		return &pb.OpResult{}, accepted
	case *pb.Op_Delete:
		return s.delete(op.Delete), accepted
	case *pb.Op_Add:
		return s.add(string(op.Add.GetKey()), op.Add.GetDelta())
	case *pb.Op_Append:
		key := string(op.Append.GetKey())
		s.write(key, s.keys[key].value+string(op.Append.GetValue()), s.keys[key].lease)
		return &pb.OpResult{Count: int64(len(s.keys[key].value))}, accepted
	case *pb.Op_Push:
		name := string(op.Push.GetKey())
		s.queues[name] = append(slices.Clip(s.queues[name]), string(op.Push.GetItem()))
		return &pb.OpResult{Count: int64(len(s.queues[name]))}, accepted
	case *pb.Op_Pop:
		return s.pop(string(op.Pop.GetKey())), accepted
	case *pb.Op_QueueLength:
		return &pb.OpResult{Count: int64(len(s.queues[string(op.QueueLength.GetKey())]))}, accepted
	case *pb.Op_Txn:
		result, refusal := s.txn(op.Txn, before)
		return &pb.OpResult{Txn: result}, refusal
	default:
		panic(fmt.Sprintf("the model has no operation %T", op))
	}
}

func (s store) write(key, value string, lease int64) {
	s.keys[key] = entry{value, s.keys[key].version + 1, lease}
}

func (s store) keyValue(key string) *pb.KeyValue {
	e := s.keys[key]
	return &pb.KeyValue{Key: []byte(key), Value: []byte(e.value), Version: e.version, Lease: e.lease}
}

func (s store) read(read *pb.RangeOp) *pb.OpResult {
	keys := selectNames(s.keys, read.GetKey(), read.GetEnd())
	result := &pb.OpResult{Count: int64(len(keys))}
	if read.GetCountOnly() {
		return result
	}
	for _, key := range keys {
		kv := s.keyValue(key)
		if read.GetKeysOnly() {
			kv.Value = nil
		}
		result.Kvs = append(result.Kvs, kv)
	}
	return result
}

func (s store) delete(op *pb.DeleteOp) *pb.OpResult {
	keys := selectNames(s.keys, op.GetKey(), op.GetEnd())
	for _, key := range keys {
		delete(s.keys, key)
	}
	if op.GetQueues() {
		for _, name := range selectNames(s.queues, op.GetKey(), op.GetEnd()) {
			delete(s.queues, name)
		}
	}
	return &pb.OpResult{Count: int64(len(keys))}
}

func (s store) add(key string, delta int64) (*pb.OpResult, pb.Code) {
	e, exists := s.keys[key]
	sum, err := strconv.ParseInt(e.value, 10, 64)
	if exists && err != nil {
		return nil, pb.Code_CODE_NOT_A_NUMBER
	}
	sum += delta
	s.write(key, strconv.FormatInt(sum, 10), e.lease)
	return &pb.OpResult{Sum: sum}, accepted
}

func (s store) pop(name string) *pb.OpResult {
	items := s.queues[name]
	if len(items) == 0 {
		return &pb.OpResult{}
	}
	if s.queues[name] = items[1:]; len(items) == 1 {
		delete(s.queues, name)
	}
	return &pb.OpResult{Count: int64(len(items)), Item: []byte(items[0])}
}

// selectNames returns, in order, the names in m that key and end select.
func selectNames[V any](m map[string]V, key, end []byte) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m)), func(name string) bool {
		if len(end) == 0 {
			return name != string(key)
		}
		return name < string(key) || string(end) != "\x00" && name >= string(end)
	})
}

// describe renders every part of a response that the model predicts. Two responses agree if their texts are equal.
func describe(response *pb.Response, refusal pb.Code) string {
	switch {
	case refusal != accepted:
		return refusal.String()
	case response.GetTxn() != nil:
		return describeTxn(response.GetTxn())
	default:
		return "ok" + describeKVs(response.GetWait().GetKvs())
	}
}

func describeTxn(txn *pb.TxnResult) string {
	var text strings.Builder
	text.WriteString(strconv.FormatBool(txn.GetSucceeded()))
	for _, result := range txn.GetResults() {
		if result.GetTxn() != nil {
			fmt.Fprintf(&text, " [%s]", describeTxn(result.GetTxn()))
			continue
		}
		fields := describeNumber("count", result.GetCount()) + describeNumber("sum", result.GetSum())
		if len(result.GetItem()) > 0 {
			fields += fmt.Sprintf(" item %q", result.GetItem())
		}
		fmt.Fprintf(&text, " [%s]", strings.TrimSpace(fields+describeKVs(result.GetKvs())))
	}
	return text.String()
}

func describeKVs(kvs []*pb.KeyValue) string {
	var text strings.Builder
	for _, kv := range kvs {
		fmt.Fprintf(&text, " (%q=%q%s%s)", kv.GetKey(), kv.GetValue(), describeNumber("version", kv.GetVersion()),
			describeNumber("lease", kv.GetLease()))
	}
	return text.String()
}

func describeNumber(name string, n int64) string {
	if n == 0 {
		return ""
	}
	return " " + name + " " + strconv.FormatInt(n, 10)
}
