package workload

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/chaos/driver"
	pb "github.com/muster/muster/proto/muster/v1"
)

// endlessTTL is longer than any run, because the model has no time.
const endlessTTL = 24 * time.Hour

var (
	// Two of the keys lie below a path, for delete-prefix.
	directory = []byte("dir")
	keys      = [][]byte{[]byte("a"), []byte("dir/b"), []byte("dir/c")}
	counter   = []byte("counter")
	queue     = []byte("dir/queue")
)

// The protocols that can express an operation.
var (
	native      = []driver.Protocol{driver.Native}
	etcd        = []driver.Protocol{driver.Etcd}
	torch       = []driver.Protocol{driver.TCPStore}
	notTorch    = []driver.Protocol{driver.Native, driver.Etcd}
	notEtcd     = []driver.Protocol{driver.Native, driver.TCPStore}
	anyProtocol = []driver.Protocol{driver.Native, driver.Etcd, driver.TCPStore}
)

type operation struct {
	name          string
	in            []driver.Protocol
	request       func(*caller) *pb.Request
	blocks, paged bool
}

var operations = []operation{
	{name: "set", in: anyProtocol, request: func(c *caller) *pb.Request { return ops.Batch(c.put(c.key())) }},
	{name: "get", in: anyProtocol, request: func(c *caller) *pb.Request { return ops.Batch(ops.Get(c.key())) }},
	{name: "blocking get", in: native, blocks: true, request: func(c *caller) *pb.Request {
		return ops.Wait(&pb.Wait{Keys: [][]byte{c.key()}, ReturnValues: true})
	}},
	{name: "wait", in: notEtcd, blocks: true, request: func(c *caller) *pb.Request {
		return ops.Wait(&pb.Wait{Keys: [][]byte{c.key(), counter}})
	}},
	{name: "add", in: notEtcd, request: func(c *caller) *pb.Request { return ops.Batch(c.add(counter)) }},
	// This often fails because the key holds text, and then the put must not be applied either.
	{name: "set and add", in: native, request: func(c *caller) *pb.Request {
		return ops.Batch(c.put(keys[0]), c.add(keys[1]))
	}},
	{name: "compare-and-set", in: notTorch, request: func(c *caller) *pb.Request {
		key := c.key()
		return ops.CompareAndSet(ops.ValueIs(key, c.guess(key)), c.valueFor(key), 0)
	}},
	{name: "compare-and-set", in: torch, request: func(c *caller) *pb.Request {
		key := c.key()
		expect := ops.ValueIs(key, c.guess(key))
		return ops.Txn(&pb.Txn{
			Compares: []*pb.Compare{expect}, Success: []*pb.Op{c.put(key)}, Failure: []*pb.Op{ops.Get(key)},
		})
	}},
	{name: "set if absent", in: notTorch, request: func(c *caller) *pb.Request {
		key := c.key()
		return ops.CompareAndSet(ops.Absent(key), c.valueFor(key), 0)
	}},
	{name: "count", in: notTorch, request: func(*caller) *pb.Request { return ops.Batch(ops.Count()) }},
	{name: "delete", in: anyProtocol, request: func(c *caller) *pb.Request { return ops.Batch(ops.Delete(c.key())) }},
	{name: "delete-prefix", in: notTorch, request: func(c *caller) *pb.Request {
		op := ops.DeleteBelow(directory)
		op.GetDelete().Queues = c.client.Protocol == driver.Native
		return ops.Batch(op)
	}},
	{name: "list", in: notTorch, paged: true, request: func(*caller) *pb.Request { return ops.Batch(readAll()) }},
	{name: "append", in: notEtcd, request: func(c *caller) *pb.Request {
		return ops.Batch(ops.Append(c.key(), c.value()))
	}},
	{name: "multi-get", in: notTorch, request: func(*caller) *pb.Request {
		return ops.Batch(ops.Get(keys[0]), ops.Get(keys[1]), ops.Get(keys[2]), ops.Get(counter))
	}},
	{name: "multi-set", in: anyProtocol, request: func(c *caller) *pb.Request {
		return ops.Batch(c.put(keys[0]), c.put(keys[2]))
	}},
	{name: "txn", in: native, request: (*caller).txn},
	{name: "txn", in: etcd, request: (*caller).etcdTxn},
	{name: "push", in: notEtcd, request: func(c *caller) *pb.Request { return ops.Batch(ops.Push(queue, c.value())) }},
	{name: "pop", in: notEtcd, request: func(*caller) *pb.Request { return ops.Batch(ops.Pop(queue)) }},
	{name: "queue length", in: notEtcd, request: func(*caller) *pb.Request {
		return ops.Batch(ops.QueueLength(queue))
	}},
	{name: "grant", in: notTorch, request: func(c *caller) *pb.Request {
		return ops.Grant(&pb.LeaseGrant{Id: c.lease(), TtlMs: endlessTTL.Milliseconds()})
	}},
	{name: "set under lease", in: notTorch, request: func(c *caller) *pb.Request {
		return ops.Batch(ops.Put(c.key(), c.value(), c.lease()))
	}},
	// etcd renews outside its log, and does not promise that to be linearizable.
	{name: "renew", in: native, request: func(c *caller) *pb.Request { return ops.Renew(c.lease()) }},
	{name: "revoke", in: notTorch, request: func(c *caller) *pb.Request { return ops.Revoke(c.lease()) }},
}

var audit = operation{name: "audit", request: func(c *caller) *pb.Request {
	if c.client.Protocol == driver.Etcd {
		return ops.Batch(readAll())
	}
	return ops.Batch(readAll(), ops.QueueLength(queue))
}}

func (op operation) fullName(protocol driver.Protocol) string {
	return string(protocol) + " " + op.name
}

func operationsOf(protocol driver.Protocol) []operation {
	return slices.DeleteFunc(slices.Clone(operations), func(op operation) bool {
		return !slices.Contains(op.in, protocol)
	})
}

// caller makes one call at a time.
type caller struct {
	id     int
	name   string
	client driver.Client
	random *rand.Rand
	prefix int64
	values int
	// written is what it last wrote to each key, so that some swaps succeed.
	written map[string][]byte
	// latency is the duration of its last non-blocking call.
	latency time.Duration
}

func newCaller(id int, client driver.Client) *caller {
	return &caller{id: id, name: fmt.Sprintf("#%d %s", id, client), client: client, written: map[string][]byte{}}
}

func (c *caller) key() []byte { return keys[c.random.IntN(len(keys))] }

// lease returns the one lease id of the current prefix.
func (c *caller) lease() int64 { return c.prefix + 1 }

// value never repeats, so a read tells which write it saw.
func (c *caller) value() []byte {
	c.values++
	return fmt.Appendf(nil, "<%d.%d>", c.id, c.values)
}

func (c *caller) valueFor(key []byte) []byte {
	c.written[string(key)] = c.value()
	return c.written[string(key)]
}

// guess is never empty, which TCPStore would take to mean "absent".
func (c *caller) guess(key []byte) []byte {
	if value, ok := c.written[string(key)]; ok {
		return value
	}
	return c.value()
}

func (c *caller) put(key []byte) *pb.Op { return ops.Put(key, c.valueFor(key), 0) }

func (c *caller) add(key []byte) *pb.Op {
	return ops.Add(key, 1+c.random.Int64N(9), pb.AddOp_ENCODING_DECIMAL)
}

// conditions returns the outer and the inner condition of a transaction that branches twice.
func (c *caller) conditions() (rewritten, leased []*pb.Compare) {
	first := &pb.Compare_Version{Version: 1}
	return []*pb.Compare{{Key: c.key(), Relation: pb.Compare_RELATION_GREATER, Target: first}},
		[]*pb.Compare{{Key: c.key(), Target: &pb.Compare_Lease{Lease: c.lease()}}}
}

// txn branches twice, and reads its own writes.
func (c *caller) txn() *pb.Request {
	rewritten, leased := c.conditions()
	key := c.key()
	return ops.Txn(&pb.Txn{
		Compares: rewritten,
		Success:  []*pb.Op{ops.Delete(c.key()), c.add(counter), ops.Count()},
		Failure: []*pb.Op{c.put(key), ops.Nested(&pb.Txn{
			Compares: leased,
			Success:  []*pb.Op{ops.Pop(queue)},
			Failure:  []*pb.Op{ops.Push(queue, c.value()), ops.Get(key)},
		})},
	})
}

// etcdTxn is txn without counters or queues, and writes no key twice, which etcd refuses.
func (c *caller) etcdTxn() *pb.Request {
	rewritten, leased := c.conditions()
	return ops.Txn(&pb.Txn{
		Compares: rewritten,
		Success:  []*pb.Op{ops.Delete(c.key()), ops.Count()},
		Failure: []*pb.Op{c.put(keys[0]), ops.Nested(&pb.Txn{
			Compares: leased,
			Success:  []*pb.Op{ops.Delete(keys[1])},
			Failure:  []*pb.Op{c.put(keys[2]), ops.Get(keys[0])},
		})},
	})
}
