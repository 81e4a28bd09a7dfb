package fsm_test

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/muster/muster/proto/muster/v1"
)

// model is the naive twin of the machine: a whole copy of the keys for every
// revision, and no sharing of code with it.
type model struct {
	// revisions[r] is the keyspace at revision r. There is no revision 0.
	revisions []world
	compacted int64
	queues    map[string][]string
	leases    map[int64]modelLease
	now       int64
}

type world map[string]*pb.KeyValue

type modelLease struct{ ttl, deadline int64 }

func newModel() *model {
	return &model{revisions: []world{nil, {}}, queues: map[string][]string{}, leases: map[int64]modelLease{}}
}

func (m *model) revision() int64 { return int64(len(m.revisions) - 1) }
func (m *model) latest() world   { return m.revisions[m.revision()] }

// run returns the response, or the code of the error.
func (m *model) run(req *pb.Request) (response *pb.Response, code pb.Code) {
	response = &pb.Response{}
	switch body := req.GetBody().(type) {
	case *pb.Request_Txn:
		response.Txn, code = m.txn(req.GetPrefix(), body.Txn)
	case *pb.Request_Compact:
		code = m.compact(body.Compact.GetRevision())
	case *pb.Request_LeaseGrant:
		if _, exists := m.leases[body.LeaseGrant.GetId()]; exists {
			return nil, pb.Code_CODE_LEASE_EXISTS
		}
		response.Lease = m.renew(body.LeaseGrant.GetId(), body.LeaseGrant.GetTtlMs())
	case *pb.Request_LeaseRenew:
		lease, exists := m.leases[body.LeaseRenew.GetId()]
		if !exists {
			return nil, pb.Code_CODE_LEASE_NOT_FOUND
		}
		response.Lease = m.renew(body.LeaseRenew.GetId(), lease.ttl)
	case *pb.Request_LeaseRevoke:
		if _, exists := m.leases[body.LeaseRevoke.GetId()]; !exists {
			return nil, pb.Code_CODE_LEASE_NOT_FOUND
		}
		m.endLease(body.LeaseRevoke.GetId())
	}
	if code != 0 {
		return nil, code
	}
	response.Revision = m.revision()
	return response, 0
}

func (m *model) compact(revision int64) pb.Code {
	switch {
	case revision > m.revision():
		return pb.Code_CODE_FUTURE_REVISION
	case revision <= m.compacted:
		return pb.Code_CODE_COMPACTED
	}
	m.compacted = revision
	return 0
}

func (m *model) renew(id, ttl int64) *pb.Lease {
	m.leases[id] = modelLease{ttl, m.now + ttl}
	return &pb.Lease{Id: id, TtlMs: ttl, RemainingMs: ttl}
}

func (m *model) endLease(id int64) {
	delete(m.leases, id)
	next := maps.Clone(m.latest())
	maps.DeleteFunc(next, func(_ string, kv *pb.KeyValue) bool { return kv.GetLease() == id })
	if len(next) < len(m.latest()) {
		m.revisions = append(m.revisions, next)
	}
}

func (m *model) advance(millis int64) {
	m.now += millis
	for _, id := range slices.SortedFunc(maps.Keys(m.leases), func(a, b int64) int {
		return cmp.Or(cmp.Compare(m.leases[a].deadline, m.leases[b].deadline), cmp.Compare(a, b))
	}) {
		if m.leases[id].deadline <= m.now {
			m.endLease(id)
		}
	}
}

// draft is a transaction under way, on copies.
type draft struct {
	*model
	prefix  string
	keys    world
	items   map[string][]string
	changed bool
}

func (m *model) txn(prefix []byte, txn *pb.Txn) (*pb.TxnResult, pb.Code) {
	d := &draft{model: m, keys: maps.Clone(m.latest()), items: maps.Clone(m.queues)}
	if len(prefix) > 0 {
		d.prefix = string(prefix) + "/"
	}
	result, code := d.txn(txn)
	if code != 0 {
		return nil, code
	}
	if m.queues = d.items; d.changed {
		m.revisions = append(m.revisions, d.keys)
	}
	return result, 0
}

func (d *draft) txn(txn *pb.Txn) (*pb.TxnResult, pb.Code) {
	result, ops := &pb.TxnResult{Succeeded: true}, txn.GetSuccess()
	for _, compare := range txn.GetCompares() {
		if !d.holds(compare) {
			result.Succeeded, ops = false, txn.GetFailure()
		}
	}
	for _, op := range ops {
		r := &pb.OpResult{}
		if code := d.op(op, r); code != 0 {
			return nil, code
		}
		if r.Revision = d.revision(); d.changed {
			r.Revision++
		}
		result.Results = append(result.Results, r)
	}
	return result, 0
}

func (d *draft) selects(stored string, key, end []byte) bool {
	relative, inside := strings.CutPrefix(stored, d.prefix)
	if len(end) == 0 {
		return inside && relative == string(key)
	}
	return inside && relative >= string(key) && (string(end) == "\x00" || relative < string(end))
}

func (d *draft) find(in world, key, end []byte) (found []*pb.KeyValue) {
	for _, stored := range slices.Sorted(maps.Keys(in)) {
		if d.selects(stored, key, end) {
			kv := proto.CloneOf(in[stored])
			kv.Key = []byte(strings.TrimPrefix(stored, d.prefix))
			found = append(found, kv)
		}
	}
	return found
}

func (d *draft) holds(c *pb.Compare) bool {
	found := d.find(d.latest(), c.GetKey(), c.GetEnd())
	present := len(found) > 0 || len(d.queues[d.prefix+string(c.GetKey())]) > 0
	if len(found) == 0 {
		if _, ofValue := c.GetTarget().(*pb.Compare_Value); ofValue {
			return false
		}
		found = []*pb.KeyValue{{}}
	}
	for _, kv := range found {
		var order int
		switch target := c.GetTarget().(type) {
		case *pb.Compare_Value:
			order = bytes.Compare(kv.GetValue(), target.Value)
		case *pb.Compare_Version:
			order = cmp.Compare(kv.GetVersion(), target.Version)
		case *pb.Compare_CreateRevision:
			order = cmp.Compare(kv.GetCreateRevision(), target.CreateRevision)
		case *pb.Compare_ModRevision:
			order = cmp.Compare(kv.GetModRevision(), target.ModRevision)
		case *pb.Compare_Lease:
			order = cmp.Compare(kv.GetLease(), target.Lease)
		case *pb.Compare_Present:
			order = cmp.Compare(strconv.FormatBool(present), strconv.FormatBool(target.Present))
		}
		if ![]bool{order == 0, order != 0, order < 0, order > 0}[c.GetRelation()] {
			return false
		}
	}
	return true
}

func (d *draft) store(key, value []byte, lease int64) {
	stored, revision := d.prefix+string(key), d.revision()+1
	old := d.keys[stored]
	d.keys[stored] = &pb.KeyValue{
		Value: value, Lease: lease, ModRevision: revision, CreateRevision: cmp.Or(old.GetCreateRevision(), revision), Version: old.GetVersion() + 1,
	}
	d.changed = true
}

func (d *draft) op(op *pb.Op, r *pb.OpResult) (code pb.Code) {
	switch op := op.GetOp().(type) {
	case *pb.Op_Txn:
		r.Txn, code = d.txn(op.Txn)
	case *pb.Op_Range:
		code = d.read(op.Range, r)
	case *pb.Op_Put:
		code = d.put(op.Put, r)
	case *pb.Op_Delete:
		d.delete(op.Delete, r)
	case *pb.Op_Add:
		old := d.keys[d.prefix+string(op.Add.GetKey())]
		number, err := strconv.ParseInt(string(old.GetValue()), 10, 64)
		if old != nil && err != nil {
			return pb.Code_CODE_NOT_A_NUMBER
		}
		r.Sum = number + op.Add.GetDelta()
		d.store(op.Add.GetKey(), []byte(strconv.FormatInt(r.GetSum(), 10)), old.GetLease())
	case *pb.Op_Append:
		old := d.keys[d.prefix+string(op.Append.GetKey())]
		value := slices.Concat(old.GetValue(), op.Append.GetValue())
		r.Count = int64(len(value))
		d.store(op.Append.GetKey(), value, old.GetLease())
	case *pb.Op_Push:
		name := d.prefix + string(op.Push.GetKey())
		d.items[name] = slices.Concat(d.items[name], []string{string(op.Push.GetItem())})
		r.Count = int64(len(d.items[name]))
	case *pb.Op_Pop:
		name := d.prefix + string(op.Pop.GetKey())
		if items := d.items[name]; len(items) > 0 {
			r.Item, r.Count, d.items[name] = []byte(items[0]), int64(len(items)), items[1:]
		}
	case *pb.Op_QueueLength:
		r.Count = int64(len(d.items[d.prefix+string(op.QueueLength.GetKey())]))
	}
	return code
}

func (d *draft) put(op *pb.PutOp, r *pb.OpResult) pb.Code {
	old, value, lease := d.keys[d.prefix+string(op.GetKey())], op.GetValue(), op.GetLease()
	if _, exists := d.leases[lease]; lease != 0 && !exists && !op.GetKeepLease() {
		return pb.Code_CODE_LEASE_NOT_FOUND
	}
	if old == nil && (op.GetKeepValue() || op.GetKeepLease()) {
		return pb.Code_CODE_KEY_NOT_FOUND
	}
	if op.GetKeepValue() {
		value = old.GetValue()
	}
	if op.GetKeepLease() {
		lease = old.GetLease()
	}
	if op.GetReturnPrevious() {
		r.Kvs = d.find(d.keys, op.GetKey(), nil)
	}
	d.store(op.GetKey(), value, lease)
	return 0
}

func (d *draft) delete(op *pb.DeleteOp, r *pb.OpResult) {
	found := d.find(d.keys, op.GetKey(), op.GetEnd())
	for _, kv := range found {
		delete(d.keys, d.prefix+string(kv.GetKey()))
		d.changed = true
	}
	if r.Count = int64(len(found)); op.GetReturnPrevious() {
		r.Kvs = found
	}
	maps.DeleteFunc(d.items, func(name string, _ []string) bool { return op.GetQueues() && d.selects(name, op.GetKey(), op.GetEnd()) })
}

func (d *draft) read(op *pb.RangeOp, r *pb.OpResult) pb.Code {
	in := d.keys
	switch at := op.GetRevision(); {
	case at > d.revision():
		return pb.Code_CODE_FUTURE_REVISION
	case at > 0 && at < d.compacted:
		return pb.Code_CODE_COMPACTED
	case at > 0:
		in = d.revisions[at]
	}
	found := d.find(in, op.GetKey(), op.GetEnd())
	if r.Count = int64(len(found)); op.GetCountOnly() {
		return 0
	}
	found = slices.DeleteFunc(found, func(kv *pb.KeyValue) bool {
		return kv.GetModRevision() < op.GetMinModRevision() || (op.GetMaxCreateRevision() > 0 && kv.GetCreateRevision() > op.GetMaxCreateRevision())
	})
	slices.SortStableFunc(found, func(a, b *pb.KeyValue) int {
		order := []int{
			bytes.Compare(a.GetKey(), b.GetKey()), cmp.Compare(a.GetVersion(), b.GetVersion()), cmp.Compare(a.GetCreateRevision(), b.GetCreateRevision()),
			cmp.Compare(a.GetModRevision(), b.GetModRevision()), bytes.Compare(a.GetValue(), b.GetValue()),
		}[op.GetSortBy()]
		if op.GetDescending() {
			return -order
		}
		return order
	})
	if limit := op.GetLimit(); limit > 0 && int64(len(found)) > limit {
		found, r.More = found[:limit], true
	}
	for _, kv := range found {
		if op.GetKeysOnly() {
			kv.Value = nil
		}
	}
	r.Kvs = found
	return 0
}
