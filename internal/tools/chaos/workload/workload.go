// Package workload drives a cluster over all its protocols at once, and records a history for package check.
package workload

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	callTimeout = 2 * time.Second
	// longTimeout outlasts a long fault, and leaves a client's library the time to resend a call.
	longTimeout = 30 * time.Second
	// failurePause keeps a client whose calls fail at once from spinning.
	failurePause = 50 * time.Millisecond
	pollPause    = 10 * time.Millisecond
)

type Config struct {
	// Clients are shared out among the workloads. The first reads the store before
	// and after, and so must be neither tied nor TCPStore's.
	Clients []driver.Client
	Seed    uint64
	// Teams is the number of teams of callers, if more than the minimum are wanted.
	Teams int
	// Length is how long the run is meant to last. A long one is paced, to bound its history.
	Length time.Duration
	// Burst, if set, limits the busiest workloads to the first Burst of each Period. Calls then overlap as much as
	// before, but there are far fewer.
	Burst, Period time.Duration
	// Light runs only a slow counter, for a cluster that others use too. Otherwise the cluster must hold no data from
	// an earlier run, and have no other writers.
	Light bool
}

type Run struct {
	config Config
	began  time.Time

	// Loops stop when working ends. Their calls are held until abort ends ctx.
	ctx, working context.Context
	abort, stop  context.CancelFunc
	loops        sync.WaitGroup
	streams      uint64 // of random numbers, handed out so far
	// progress has, for some loops, the time of the latest call that succeeded.
	progress []*lastSuccess

	teams    []team
	watchers []*watcher
	writes   atomic.Int64

	mu       sync.Mutex
	history  check.History
	samples  []Sample
	failures []error
	// succeeded counts the history's operations by name.
	succeeded map[string]int
}

// Sample is the timing of one call, of any workload.
type Sample struct {
	Returned, Took time.Duration
	Outcome        check.Outcome
	Write          bool
	// Parked calls wait for other clients, so their time says nothing of the store's speed.
	Parked bool
}

type lastSuccess struct {
	client driver.Client
	called atomic.Int64
}

// Start begins a run, which lasts until Finish or the end of ctx.
func Start(ctx context.Context, config Config) (_ *Run, err error) {
	r := &Run{config: config, began: time.Now(), succeeded: map[string]int{}}
	r.ctx, r.abort = context.WithCancel(ctx)
	r.working, r.stop = context.WithCancel(r.ctx)
	if config.Light {
		r.startCounters()
		return r, nil
	}
	if r.history.Before, err = r.snapshot(ctx); err != nil {
		r.abort()
		return nil, err
	}
	r.startWatchers()
	r.startRegisters()
	r.startCounters()
	r.startLeases()
	r.startBarriers()
	r.startRounds()
	r.startWaits()
	return r, nil
}

// Now returns the time since the run began, which is the history's clock.
func (r *Run) Now() time.Duration { return time.Since(r.began) }

// Writes returns how many writes have been acknowledged so far.
func (r *Run) Writes() int64 { return r.writes.Load() }

// MaxOpenCalls is the most calls that can be under way at once.
func (r *Run) MaxOpenCalls() int64 {
	// A barrier has a call for each rank, and a wait has a second call beside it.
	return int64(r.streams) + int64(len(notEtcd)*(barrierSize-1)+len(r.config.Clients))
}

// Samples returns the timing of the calls so far, in the order they returned.
func (r *Run) Samples() []Sample {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clip(r.samples)
}

// AwaitService waits until every client has succeeded in a call made from now on.
func (r *Run) AwaitService(ctx context.Context) error {
	since := int64(r.Now())
	for _, p := range r.progress {
		for p.called.Load() < since {
			if !wake.After(ctx, pollPause) {
				return fmt.Errorf("the client %q is not being served: %w", p.client, ctx.Err())
			}
		}
	}
	return nil
}

// Finish stops the workloads, reads the final state, and returns the history. If the cluster does not let it do so
// before ctx ends, the error says what is missing, and the history is whatever there is.
func (r *Run) Finish(ctx context.Context) (*check.History, error) {
	defer r.abort()
	defer context.AfterFunc(ctx, r.abort)()
	r.stop()
	r.loops.Wait()
	err := errors.Join(r.failures...)
	if ctx.Err() != nil {
		return &r.history, errors.Join(err, fmt.Errorf("some calls were never answered: %w", ctx.Err()))
	}
	steps := []func(context.Context) error{r.readCounters, r.audit, r.finishWatchers}
	if r.config.Light {
		steps = steps[:1]
	}
	for _, step := range steps {
		if failure := step(ctx); failure != nil {
			return &r.history, errors.Join(err, failure)
		}
	}
	return &r.history, err
}

// loop runs step repeatedly, with its own random number stream, until the run stops or step fails.
func (r *Run) loop(step func(*rand.Rand) error) {
	r.streams++
	random := rand.New(rand.NewPCG(r.config.Seed, r.streams))
	r.loops.Go(func() {
		for r.working.Err() == nil {
			if err := step(random); err != nil {
				r.record(func() { r.failures = append(r.failures, err) })
				return
			}
		}
	})
}

// awaitBurst sleeps until the next burst, unless one is under way.
func (r *Run) awaitBurst() {
	if burst, period := r.config.Burst, r.config.Period; burst > 0 && r.Now()%period >= burst {
		wake.After(r.working, period-r.Now()%period)
	}
}

func (r *Run) record(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
}

// roaming returns the clients that speak one of these protocols and fail over quickly.
func (r *Run) roaming(protocols ...driver.Protocol) []driver.Client {
	return slices.DeleteFunc(slices.Clone(r.config.Clients), func(c driver.Client) bool {
		return c.Tied || c.LongTimeout || !slices.Contains(protocols, c.Protocol)
	})
}

func (r *Run) longTimeoutClients() []driver.Client {
	return slices.DeleteFunc(slices.Clone(r.config.Clients), func(c driver.Client) bool { return !c.LongTimeout })
}

func timeoutOf(client driver.Client) time.Duration {
	if client.LongTimeout {
		return longTimeout
	}
	return callTimeout
}

func (r *Run) trackSuccess(client driver.Client) *lastSuccess {
	p := &lastSuccess{client: client}
	r.progress = append(r.progress, p)
	return p
}

func (p *lastSuccess) note(o check.Operation) {
	if o.Err == nil {
		p.called.Store(int64(o.Called))
	}
}

func (r *Run) call(ctx context.Context, client driver.Client, req *pb.Request) check.Operation {
	o := check.Operation{Request: req, Terse: client.Protocol == driver.TCPStore}
	o.Called = r.Now()
	o.Response, o.Err = client.Do(ctx, req)
	o.Returned = r.Now()

	sample := Sample{
		Returned: o.Returned, Took: o.Returned - o.Called, Outcome: o.Outcome(),
		Write: request.KindOf(req) == request.Write,
		Parked: req.GetWait() != nil || req.GetRendezvousQuery() != nil ||
			req.GetRendezvousCommand().GetArrive() != nil,
	}
	if sample.Write && o.Err == nil {
		r.writes.Add(1)
	}
	r.record(func() { r.samples = append(r.samples, sample) })
	return o
}

func (r *Run) callWithin(timeout time.Duration, client driver.Client, req *pb.Request) check.Operation {
	ctx, cancel := context.WithTimeout(r.ctx, timeout)
	defer cancel()
	return r.call(ctx, client, req)
}

// retry repeats an idempotent call until it is answered or ctx ends.
func (r *Run) retry(ctx context.Context, timeout time.Duration, client driver.Client,
	req *pb.Request) check.Operation {
	for {
		if o := r.callWithin(timeout, client, req); o.Outcome() == check.Answered || !wake.After(ctx, failurePause) {
			return o
		}
	}
}

func under(prefix string, req *pb.Request) *pb.Request {
	req.Prefix = []byte(driver.Root + prefix)
	return req
}

func upTo(random *rand.Rand, limit time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(limit)))
}
