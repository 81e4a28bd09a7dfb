package clustertest

import (
	"math/rand/v2"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
)

// etcdProgram draws requests from so few keys, values and leases that they collide.
// It draws none of those that docs/etcd.md lists as answered differently.
type etcdProgram struct {
	*rand.Rand
	revision, compacted int64
}

func oneOf[T any](p *etcdProgram, choices ...T) T { return choices[p.IntN(len(choices))] }

func (p *etcdProgram) oneIn(n int) bool { return p.IntN(n) == 0 }

// key picks one of ten keys, because etcd's sort is stable only for up to twelve.
func (p *etcdProgram) key() []byte {
	if p.oneIn(150) {
		return nil
	}
	return []byte(oneOf(p, "\x00", "a", "a\x00", "a/b", "a/c", "a0", "b", "c", "\xff", "\xff\xff"))
}

func (p *etcdProgram) end() []byte { return oneOf(p, nil, nil, nil, []byte{0}, p.key(), p.key()) }

func (p *etcdProgram) value() []byte { return []byte(oneOf(p, "", "1", "2", "10", "\xfe")) }

func (p *etcdProgram) lease() int64 { return oneOf[int64](p, 1, 2, 3, -4) }

// someRevision is near the present or near the start of history, on either side.
func (p *etcdProgram) someRevision() int64 {
	return max(oneOf(p, p.revision+1-p.Int64N(12), p.compacted-1+p.Int64N(3)), 0)
}

func (p *etcdProgram) sometimes(n int, value int64) int64 {
	if p.oneIn(n) {
		return value
	}
	return 0
}

func (p *etcdProgram) read() *etcdserverpb.RangeRequest {
	r := &etcdserverpb.RangeRequest{
		Key: p.key(), RangeEnd: oneOf(p, p.end(), []byte{0}), Limit: p.sometimes(2, p.Int64N(5)-1), Revision: p.sometimes(4, p.someRevision()),
		SortOrder: etcdserverpb.RangeRequest_SortOrder(p.sometimes(2, p.Int64N(3))), SortTarget: etcdserverpb.RangeRequest_SortTarget(p.sometimes(2, p.Int64N(5))),
		KeysOnly: p.oneIn(5), CountOnly: p.oneIn(8), Serializable: p.oneIn(4),
		MinModRevision: p.sometimes(10, p.someRevision()), MaxModRevision: p.sometimes(10, p.someRevision()),
		MinCreateRevision: p.sometimes(10, p.someRevision()), MaxCreateRevision: p.sometimes(10, p.someRevision()),
	}
	switch draw := p.IntN(100); {
	case draw == 0:
		r.SortOrder = 3
	case draw == 1:
		r.SortTarget = 5
	case r.SortOrder == etcdserverpb.RangeRequest_NONE && r.SortTarget != etcdserverpb.RangeRequest_KEY:
		r.Limit = 0
	}
	return r
}

// put keeps a value or lease only if mayKeep: etcd crashes if an earlier op has deleted the key.
func (p *etcdProgram) put(mayKeep bool) *etcdserverpb.PutRequest {
	return &etcdserverpb.PutRequest{
		Key: p.key(), Value: oneOf(p, nil, p.value(), p.value()), Lease: p.sometimes(4, p.lease()), PrevKv: p.oneIn(2),
		IgnoreValue: mayKeep && p.oneIn(8), IgnoreLease: mayKeep && p.oneIn(8),
	}
}

func (p *etcdProgram) delete() *etcdserverpb.DeleteRangeRequest {
	return &etcdserverpb.DeleteRangeRequest{Key: p.key(), RangeEnd: oneOf(p, nil, p.end()), PrevKv: p.oneIn(2)}
}

func (p *etcdProgram) compare() *etcdserverpb.Compare {
	c := oneOf(p,
		&etcdserverpb.Compare{Target: etcdserverpb.Compare_VERSION, TargetUnion: &etcdserverpb.Compare_Version{Version: p.Int64N(4)}},
		&etcdserverpb.Compare{Target: etcdserverpb.Compare_CREATE, TargetUnion: &etcdserverpb.Compare_CreateRevision{CreateRevision: p.sometimes(2, p.someRevision())}},
		&etcdserverpb.Compare{Target: etcdserverpb.Compare_MOD, TargetUnion: &etcdserverpb.Compare_ModRevision{ModRevision: p.someRevision()}},
		&etcdserverpb.Compare{Target: etcdserverpb.Compare_VALUE, TargetUnion: &etcdserverpb.Compare_Value{Value: p.value()}},
		&etcdserverpb.Compare{Target: etcdserverpb.Compare_LEASE, TargetUnion: &etcdserverpb.Compare_Lease{Lease: p.sometimes(2, p.lease())}},
	)
	if p.oneIn(10) {
		c.Target = etcdserverpb.Compare_CompareTarget(p.IntN(5))
	}
	c.Key, c.RangeEnd, c.Result = p.key(), p.end(), etcdserverpb.Compare_CompareResult(p.IntN(4))
	return c
}

func (p *etcdProgram) txn(depth int) *etcdserverpb.TxnRequest {
	txn := &etcdserverpb.TxnRequest{Success: p.branch(depth), Failure: p.branch(depth)}
	for range oneOf(p, 0, 1, 1, 2) {
		txn.Compare = append(txn.Compare, p.compare())
	}
	for range p.sometimes(60, 123+p.Int64N(6)) { // about the limit
		txn.Compare = append(txn.Compare, &etcdserverpb.Compare{Key: []byte("absent")})
	}
	return txn
}

func (p *etcdProgram) branch(depth int) (ops []*etcdserverpb.RequestOp) {
	for i := range p.IntN(4) {
		op := &etcdserverpb.RequestOp{}
		switch draw := p.IntN(200); {
		case draw == 0: // an empty op
		case draw < 40 && depth < 2:
			op.Request = &etcdserverpb.RequestOp_RequestTxn{RequestTxn: p.txn(depth + 1)}
		case draw < 100:
			op.Request = &etcdserverpb.RequestOp_RequestRange{RequestRange: p.read()}
		case draw < 170:
			op.Request = &etcdserverpb.RequestOp_RequestPut{RequestPut: p.put(depth == 0 && i == 0)}
		default:
			op.Request = &etcdserverpb.RequestOp_RequestDeleteRange{RequestDeleteRange: p.delete()}
		}
		ops = append(ops, op)
	}
	return ops
}

func (p *etcdProgram) watch() *etcdserverpb.WatchCreateRequest {
	r := &etcdserverpb.WatchCreateRequest{
		Key: p.key(), RangeEnd: oneOf(p, p.end(), []byte{0}), WatchId: p.sometimes(3, p.Int64N(40)), PrevKv: p.oneIn(2), Fragment: p.oneIn(4),
		StartRevision: oneOf(p, 0, 0, p.someRevision(), p.someRevision(), p.someRevision(), p.revision+3, p.sometimes(4, -1)),
	}
	for range p.sometimes(3, 1+p.Int64N(2)) {
		r.Filters = append(r.Filters, etcdserverpb.WatchCreateRequest_FilterType(p.IntN(3)))
	}
	return r
}
