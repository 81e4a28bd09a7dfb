package workload

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/muster/muster/internal/backend"
	"github.com/muster/muster/internal/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// leaseTTL outlasts any run, because the model knows no time.
const leaseTTL = 24 * time.Hour

var (
	// Two of the keys lie below a path, for delete-prefix.
	directory = []byte("dir")
	keys      = [][]byte{[]byte("a"), []byte("dir/b"), []byte("dir/c")}
	counter   = []byte("counter")
	queue     = []byte("dir/queue")
)

// operation is one thing that a user can ask of the store.
type operation struct {
	name          string
	request       func(*caller) *pb.Request
	blocks, paged bool
}

var operations = []operation{
	{name: "set", request: func(c *caller) *pb.Request { return ops.Batch(ops.Put(c.key(), c.value(), 0)) }},
	{name: "get", request: func(c *caller) *pb.Request { return ops.Batch(ops.Get(c.key())) }},
	{name: "blocking get", blocks: true, request: func(c *caller) *pb.Request {
		return ops.Wait(&pb.Wait{Keys: [][]byte{c.key()}, ReturnValues: true})
	}},
	{name: "wait", blocks: true, request: func(c *caller) *pb.Request {
		return ops.Wait(&pb.Wait{Keys: [][]byte{c.key(), counter}})
	}},
	{name: "add", request: func(c *caller) *pb.Request { return ops.Batch(c.add(counter)) }},
	// Usually refused, since the key holds text: then the put must not happen either.
	{name: "set and add", request: func(c *caller) *pb.Request {
		return ops.Batch(ops.Put(keys[0], c.value(), 0), c.add(keys[1]))
	}},
	{name: "compare-and-set", request: func(c *caller) *pb.Request {
		key := c.key()
		return ops.CompareAndSet(ops.ValueIs(key, c.written[string(key)]), c.valueFor(key), 0)
	}},
	{name: "set if absent", request: func(c *caller) *pb.Request {
		key := c.key()
		return ops.CompareAndSet(ops.Absent(key), c.valueFor(key), 0)
	}},
	{name: "count", request: func(*caller) *pb.Request { return ops.Batch(ops.Count()) }},
	{name: "delete", request: func(c *caller) *pb.Request { return ops.Batch(ops.Delete(c.key())) }},
	{name: "delete-prefix", request: func(*caller) *pb.Request { return ops.Batch(ops.DeleteBelow(directory)) }},
	{name: "list", paged: true, request: func(*caller) *pb.Request { return ops.Batch(readAll()) }},
	{name: "append", request: func(c *caller) *pb.Request { return ops.Batch(ops.Append(c.key(), c.value())) }},
	{name: "multi-get", request: func(*caller) *pb.Request {
		return ops.Batch(ops.Get(keys[0]), ops.Get(keys[1]), ops.Get(keys[2]), ops.Get(counter))
	}},
	{name: "multi-set", request: func(c *caller) *pb.Request {
		return ops.Batch(ops.Put(keys[0], c.valueFor(keys[0]), 0), ops.Put(keys[2], c.valueFor(keys[2]), 0))
	}},
	{name: "txn", request: (*caller).txn},
	{name: "push", request: func(c *caller) *pb.Request { return ops.Batch(ops.Push(queue, c.value())) }},
	{name: "pop", request: func(*caller) *pb.Request { return ops.Batch(ops.Pop(queue)) }},
	{name: "queue length", request: func(*caller) *pb.Request { return ops.Batch(ops.QueueLength(queue)) }},
	{name: "grant", request: func(c *caller) *pb.Request {
		return ops.Grant(&pb.LeaseGrant{Id: c.lease(), TtlMs: leaseTTL.Milliseconds()})
	}},
	{name: "set under lease", request: func(c *caller) *pb.Request { return ops.Batch(ops.Put(c.key(), c.value(), c.lease())) }},
	{name: "renew", request: func(c *caller) *pb.Request { return ops.Renew(c.lease()) }},
	{name: "revoke", request: func(c *caller) *pb.Request { return ops.Revoke(c.lease()) }},
}

var audit = operation{name: "audit", request: func(*caller) *pb.Request { return ops.Batch(readAll(), ops.QueueLength(queue)) }}

// Names returns the names of the operations that a run draws from.
func Names() []string {
	names := make([]string, len(operations))
	for i, op := range operations {
		names[i] = op.name
	}
	return names
}

// caller makes one call at a time.
type caller struct {
	id     int
	store  backend.Backend
	random *rand.Rand
	prefix int64
	values int
	// written is its guess at each key's value, so that some swaps succeed.
	written map[string][]byte
}

func (c *caller) upTo(limit time.Duration) time.Duration {
	return time.Duration(c.random.Int64N(int64(limit)))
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
	if c.written == nil {
		c.written = map[string][]byte{}
	}
	c.written[string(key)] = c.value()
	return c.written[string(key)]
}

func (c *caller) add(key []byte) *pb.Op {
	return ops.Add(key, 1+c.random.Int64N(9), pb.AddOp_ENCODING_DECIMAL)
}

// txn branches twice, and reads its own writes.
func (c *caller) txn() *pb.Request {
	rewritten := &pb.Compare{Key: c.key(), Relation: pb.Compare_RELATION_GREATER, Target: &pb.Compare_Version{Version: 1}}
	leased := &pb.Compare{Key: c.key(), Target: &pb.Compare_Lease{Lease: c.lease()}}
	key := c.key()
	return ops.Txn(&pb.Txn{
		Compares: []*pb.Compare{rewritten},
		Success:  []*pb.Op{ops.Delete(c.key()), c.add(counter), ops.Count()},
		Failure: []*pb.Op{ops.Put(key, c.valueFor(key), 0), ops.Nested(&pb.Txn{
			Compares: []*pb.Compare{leased},
			Success:  []*pb.Op{ops.Pop(queue)},
			Failure:  []*pb.Op{ops.Push(queue, c.value()), ops.Get(key)},
		})},
	})
}
