// Package workload drives every native operation against a cluster at once, and
// records a history for package check.
//
// Callers work in teams. A team contends for a handful of keys under one prefix,
// and moves to a fresh one every few hundred calls. Prefixes are checked apart,
// which keeps the search short however long the run.
package workload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/backend"
	"github.com/muster/muster/internal/chaos/check"
	"github.com/muster/muster/internal/keyrange"
	"github.com/muster/muster/internal/ops"
	"github.com/muster/muster/internal/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// maxTeamCalls bounds a run, and so its history.
	maxTeamCalls   = 1_000_000
	callsPerPrefix = 300
	// The search is factorial in a prefix's unknown outcomes, and an outage gives
	// every caller one. These two allow a prefix at most teamSize+1.
	teamSize    = 5
	unknownCost = callsPerPrefix / 2

	callTimeout = 2 * time.Second
	waitTimeout = 100 * time.Millisecond
	// One call in so many is abandoned within milliseconds, often in mid-flight.
	abandonOneIn = 100
	// maxPause, between a caller's calls, leaves processor time for the members.
	maxPause = 4 * time.Millisecond
)

// Config describes a run. The cluster must hold no earlier run, and have no
// other writers.
type Config struct {
	// Callers has a backend for each caller. Callers may share one, and
	// neighbours form a team.
	Callers []backend.Backend
	// Watchers each watch everything. The first also reads the store before and after.
	Watchers []backend.Backend
	Seed     uint64
}

// Run is a workload in progress.
type Run struct {
	config Config
	began  time.Time
	// spent counts each team's calls, by their cost, and so selects its prefix.
	spent  []atomic.Int64
	writes atomic.Int64

	stopping     atomic.Bool
	calling      sync.WaitGroup
	watchers     []*watcher
	stopWatching context.CancelFunc

	mu      sync.Mutex
	history check.History
}

// Start begins a run, which lasts until Finish or the end of ctx.
func Start(ctx context.Context, config Config) (*Run, error) {
	teams := (len(config.Callers) + teamSize - 1) / teamSize
	r := &Run{config: config, began: time.Now(), spent: make([]atomic.Int64, teams)}
	var err error
	if r.history.Before, err = r.snapshot(ctx); err != nil {
		return nil, err
	}
	var watching context.Context
	watching, r.stopWatching = context.WithCancel(ctx)
	for _, store := range config.Watchers {
		r.watchers = append(r.watchers, startWatcher(watching, store, r.history.Before.Revision))
	}
	for i, store := range config.Callers {
		c := &caller{id: i, store: store, random: rand.New(rand.NewPCG(config.Seed, uint64(i)))}
		r.calling.Go(func() { r.drive(ctx, c) })
	}
	return r, nil
}

// Writes returns how many writes have been acknowledged so far.
func (r *Run) Writes() int64 { return r.writes.Load() }

// Finish stops the callers and returns the history. The cluster must be able
// to serve: Finish reads every prefix once more, so that a write lost after the
// callers moved on is noticed, and waits for the watches to catch up.
func (r *Run) Finish(ctx context.Context) (*check.History, error) {
	defer r.stopWatching()
	r.stopping.Store(true)
	r.calling.Wait()

	auditor := &caller{id: len(r.config.Callers), store: r.config.Watchers[0]}
	for team := range r.spent {
		for spent := int64(0); spent <= r.spent[team].Load(); spent += callsPerPrefix {
			auditor.prefix = r.prefix(team, spent)
			if o := r.call(ctx, auditor, audit); o.Err != nil {
				return nil, fmt.Errorf("read the final state: %w", o.Err)
			}
		}
	}
	var err error
	if r.history.After, err = r.snapshot(ctx); err != nil {
		return nil, err
	}
	for i, w := range r.watchers {
		responses, err := w.finish(ctx, r.history.After.Revision)
		if err != nil {
			return nil, fmt.Errorf("watch %d: %w", i, err)
		}
		r.history.Watches = append(r.history.Watches, responses)
	}
	return &r.history, nil
}

// prefix numbers the prefix that a team uses once it has spent so much.
func (r *Run) prefix(team int, spent int64) int64 {
	return spent/callsPerPrefix*int64(len(r.spent)) + int64(team)
}

func (r *Run) drive(ctx context.Context, c *caller) {
	team := c.id / teamSize
	spent := &r.spent[team]
	for !r.stopping.Load() && ctx.Err() == nil && spent.Load() < maxTeamCalls {
		c.prefix = r.prefix(team, spent.Add(1))
		op := operations[c.random.IntN(len(operations))]
		timeout := callTimeout
		if c.random.IntN(abandonOneIn) == 0 {
			timeout = c.upTo(maxPause)
		} else if op.blocks {
			timeout = waitTimeout
		}
		callCtx, cancel := context.WithTimeout(ctx, timeout)
		switch o := r.call(callCtx, c, op); {
		case o.Outcome() == check.Unknown:
			spent.Add(unknownCost)
		case o.Err == nil && request.KindOf(o.Request) == request.Write:
			r.writes.Add(1)
		}
		cancel()
		time.Sleep(c.upTo(maxPause))
	}
}

func (r *Run) call(ctx context.Context, c *caller, op operation) check.Operation {
	o := check.Operation{Client: c.id, Name: op.name, Request: op.request(c)}
	o.Request.Prefix = fmt.Appendf(nil, "chaos/%06d", c.prefix)
	o.Called = time.Since(r.began)
	if op.paged {
		o.Response, o.Err = readInPages(ctx, c.store, o.Request)
	} else {
		o.Response, o.Err = c.store.Do(ctx, o.Request)
	}
	o.Returned = time.Since(r.began)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.Operations = append(r.history.Operations, o)
	return o
}

// readInPages answers a request for a whole prefix two keys at a time. The
// pages together must look like one read.
func readInPages(ctx context.Context, store backend.Backend, whole *pb.Request) (*pb.Response, error) {
	all := &pb.OpResult{}
	for page := (ops.Page{Size: 2}); ; {
		req := page.Request()
		req.Prefix = whole.GetPrefix()
		response, err := store.Do(ctx, req)
		if err != nil {
			return nil, err
		}
		all.Kvs = append(all.Kvs, ops.First(response).GetKvs()...)
		if page = page.Next(response); len(page.From) == 0 {
			all.Count = int64(len(all.GetKvs()))
			return &pb.Response{Revision: page.Revision, Txn: &pb.TxnResult{Succeeded: true, Results: []*pb.OpResult{all}}}, nil
		}
	}
}

func readAll() *pb.Op { return ops.Range(&pb.RangeOp{End: []byte(keyrange.ToEnd)}) }

func (r *Run) snapshot(ctx context.Context) (check.Snapshot, error) {
	response, err := r.config.Watchers[0].Do(ctx, ops.Batch(readAll()))
	if err != nil {
		return check.Snapshot{}, fmt.Errorf("read the whole store: %w", err)
	}
	return check.Snapshot{Revision: response.GetRevision(), KVs: ops.First(response).GetKvs()}, nil
}
