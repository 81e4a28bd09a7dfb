package workload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	counterPrefix = "counters"
	maxAddPause   = 20 * time.Millisecond
)

// tally describes one counter, and the clients that add to it.
type tally struct {
	key     []byte
	clients func(*Run) []driver.Client
	// exact adds have no deadline, so an unknown outcome is a failure and does not excuse a gap.
	exact bool
	add   func(r *Run, client driver.Client, key []byte) (check.Operation, int64)
	read  func(*pb.KeyValue) int64
}

var tallies = []tally{
	{
		key: []byte("adds"), exact: true,
		clients: func(r *Run) []driver.Client { return r.roaming(notEtcd...) },
		add: func(r *Run, client driver.Client, key []byte) (check.Operation, int64) {
			o := r.call(r.ctx, client, under(counterPrefix, ops.Batch(ops.Add(key, 1, pb.AddOp_ENCODING_DECIMAL))))
			return o, ops.First(o.Response).GetSum()
		},
		read: func(kv *pb.KeyValue) int64 {
			sum, _ := strconv.ParseInt(string(kv.GetValue()), 10, 64) // a value that is not a number counts as 0
			return sum
		},
	},
	{
		key: []byte("puts"), add: countPut, read: (*pb.KeyValue).GetVersion,
		clients: func(r *Run) []driver.Client { return r.roaming(etcd...) },
	},
	// These have their own counter, since each unknown outcome among the other puts could hide a duplicated put.
	{
		key: []byte("long-timeout puts"), add: countPut, read: (*pb.KeyValue).GetVersion,
		clients: (*Run).longTimeoutClients,
	},
}

// countPut is for etcd, which has no add. A key's version counts its puts.
func countPut(r *Run, client driver.Client, key []byte) (check.Operation, int64) {
	o := r.callWithin(timeoutOf(client), client, under(counterPrefix, ops.Batch(ops.Put(key, nil, 0), ops.Get(key))))
	if o.Err != nil {
		return o, 0
	}
	return o, ops.Found(o.Response.GetTxn().GetResults()[1]).GetVersion()
}

// talliesInUse returns the tallies that have clients, in the order of the history's counters.
func (r *Run) talliesInUse() []tally {
	return slices.DeleteFunc(slices.Clone(tallies), func(t tally) bool { return len(t.clients(r)) == 0 })
}

func (r *Run) startCounters() {
	used := r.talliesInUse()
	r.record(func() { r.history.Counters = make([]check.Counter, len(used)) })
	for i, t := range used {
		counter := &r.history.Counters[i]
		counter.Name = string(t.key)
		for _, client := range t.clients(r) {
			lastSuccess, name := r.trackSuccess(client), client.String()
			r.loop(func(random *rand.Rand) error {
				r.awaitBurst()
				o, sum := t.add(r, client, t.key)
				lastSuccess.note(o)
				switch {
				case o.Err == nil:
					add := check.Add{Client: name, Sum: sum, Span: o.Span}
					r.record(func() { counter.Adds = append(counter.Adds, add) })
				case o.Outcome() == check.Answered, t.exact && o.Outcome() != check.NoEffect && r.ctx.Err() == nil:
					r.record(func() { counter.Unknown++ })
					return fmt.Errorf("an add by %s failed: %w", client, o.Err)
				case o.Outcome() != check.NoEffect:
					r.record(func() { counter.Unknown++ })
					fallthrough
				default:
					time.Sleep(failurePause)
				}
				time.Sleep(upTo(random, maxAddPause))
				return nil
			})
		}
	}
}

func (r *Run) readCounters(ctx context.Context) error {
	for i, t := range r.talliesInUse() {
		o := r.retry(ctx, callTimeout, r.config.Clients[0], under(counterPrefix, ops.Batch(ops.Get(t.key))))
		if o.Err != nil {
			return fmt.Errorf("read the counter %q: %w", t.key, o.Err)
		}
		final := t.read(ops.Found(ops.First(o.Response)))
		r.history.Counters[i].Final = &final
	}
	return nil
}
