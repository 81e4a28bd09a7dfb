package workload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Callers work in teams of mixed protocols. A team contends for a few keys under one prefix, and moves to a new prefix
// every few hundred calls. Prefixes are checked separately, so the search time grows only linearly with the run.
const (
	minTeams       = 4
	callsPerPrefix = 300
	// The search time is factorial in a prefix's unknown outcomes, and an outage gives every caller one. These two
	// constants limit a prefix to teamSize+1 of them.
	teamSize    = 5
	unknownCost = callsPerPrefix / 2

	// maxParked is how long a blocking call waits for its keys, on top of twice its caller's last latency.
	maxParked = 100 * time.Millisecond
	// One call in abandonOneIn is cancelled within milliseconds, often in flight.
	abandonOneIn = 100
	// maxRedraws is how many more times an operation is drawn, if the one drawn has succeeded often enough.
	maxRedraws = 6
	// maxPause, between a caller's calls, leaves processor time for the members.
	maxPause = 4 * time.Millisecond
	// plannedCalls limits the calls in a run's Length, because each is kept in memory.
	plannedCalls = 500_000
)

// team counts the cost of its calls, which selects its current prefix.
type team struct{ spent atomic.Int64 }

// prefix returns the number of the prefix that a team uses after spending the given cost.
func (r *Run) prefix(team int, spent int64) int64 {
	return spent/callsPerPrefix*int64(len(r.teams)) + int64(team)
}

func (r *Run) startRegisters() {
	clients := slices.Clone(r.config.Clients)
	shuffler := rand.New(rand.NewPCG(r.config.Seed, 0))
	shuffler.Shuffle(len(clients), func(i, j int) { clients[i], clients[j] = clients[j], clients[i] })
	r.teams = make([]team, max(minTeams, r.config.Teams, (len(clients)+teamSize-1)/teamSize))
	callers := len(r.teams) * teamSize
	pause := max(maxPause, 2*r.config.Length/time.Duration(plannedCalls/callers))
	for id := range callers {
		c := newCaller(id, clients[id%len(clients)])
		choices := operationsOf(c.client.Protocol)
		lastSuccess := r.trackSuccess(c.client)
		spent := &r.teams[id/teamSize].spent
		r.loop(func(random *rand.Rand) error {
			r.awaitBurst()
			c.random = random
			c.prefix = r.prefix(id/teamSize, spent.Add(1))
			op, timeout := r.choose(c, choices), timeoutOf(c.client)
			if random.IntN(abandonOneIn) == 0 {
				timeout = upTo(random, maxPause)
			} else if op.blocks {
				timeout = min(maxParked+2*c.latency, callTimeout)
			}
			o := r.perform(c, op, timeout)
			lastSuccess.note(o)
			if o.Outcome() == check.Unknown {
				spent.Add(unknownCost)
			}
			switch {
			case op.blocks:
			case o.Outcome() == check.Answered:
				c.latency = o.Returned - o.Called
			default:
				time.Sleep(failurePause)
			}
			time.Sleep(upTo(random, pause))
			return nil
		})
	}
}

// choose favours the operations that have yet to succeed often enough for a pass.
func (r *Run) choose(c *caller, choices []operation) operation {
	r.mu.Lock()
	defer r.mu.Unlock()
	op := choices[c.random.IntN(len(choices))]
	for redraws := 0; redraws < maxRedraws && r.succeeded[op.fullName(c.client.Protocol)] >= minOfEachKind; redraws++ {
		op = choices[c.random.IntN(len(choices))]
	}
	return op
}

func (r *Run) perform(c *caller, op operation, timeout time.Duration) (o check.Operation) {
	req := under(fmt.Sprintf("%06d", c.prefix), op.request(c))
	if op.paged {
		o = r.readInPages(timeout, c.client, req)
	} else {
		o = r.callWithin(timeout, c.client, req)
	}
	o.Client, o.Name = c.name, op.fullName(c.client.Protocol)
	r.record(func() {
		r.history.Operations = append(r.history.Operations, o)
		if o.Err == nil {
			r.succeeded[o.Name]++
		}
	})
	return o
}

// readInPages answers a request for a whole prefix two keys at a time. The pages together must look like one read.
func (r *Run) readInPages(timeout time.Duration, client driver.Client, whole *pb.Request) check.Operation {
	called, all := r.Now(), &pb.OpResult{}
	for page := (ops.Page{Size: 2}); ; {
		req := page.Request()
		req.Prefix = whole.GetPrefix()
		o := r.callWithin(timeout, client, req)
		o.Request, o.Called = whole, called
		if o.Err != nil {
			return o
		}
		all.Kvs = append(all.Kvs, ops.First(o.Response).GetKvs()...)
		if page = page.Next(o.Response); len(page.From) == 0 {
			all.Count = int64(len(all.GetKvs()))
			o.Response = &pb.Response{
				Revision: page.Revision, Txn: &pb.TxnResult{Succeeded: true, Results: []*pb.OpResult{all}},
			}
			return o
		}
	}
}

// audit reads every prefix once more, so that a write lost after the callers moved on is noticed.
func (r *Run) audit(ctx context.Context) error {
	auditor := newCaller(len(r.teams)*teamSize, r.config.Clients[0])
	for team := range r.teams {
		for spent := int64(0); spent <= r.teams[team].spent.Load(); spent += callsPerPrefix {
			auditor.prefix = r.prefix(team, spent)
			for o := r.perform(auditor, audit, callTimeout); o.Err != nil; o = r.perform(auditor, audit, callTimeout) {
				if ctx.Err() != nil {
					return fmt.Errorf("read the final state: %w", o.Err)
				}
				time.Sleep(failurePause)
			}
		}
	}
	return nil
}

func readAll() *pb.Op { return ops.Range(&pb.RangeOp{End: []byte(keyrange.ToEnd)}) }
