// Package bench puts load on a store and measures it, over the native API,
// etcd's or PyTorch's. The last two work against those projects' own servers
// too, which is what makes comparisons fair.
package bench

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
)

// Options describe one run. Each work uses those that concern it.
type Options struct {
	// Protocol is one of Protocols.
	Protocol  string
	Endpoints []string
	// Client has the TLS and the credentials. Its endpoints are not used.
	Client client.Config
	// Prefix is where the run's keys go. They are removed afterwards unless Keep is set.
	Prefix string
	Keep   bool

	// Clients is the number of callers, ranks, hosts or leases.
	Clients int
	// Connections are shared by the clients. TCPStore clients each have their own.
	Connections int
	// A run ends after Duration, or after Count operations if that is not zero.
	Duration time.Duration
	Count    int64

	Keys, ValueBytes int
	Rounds           int
	RanksPerHost     int
	TTL              time.Duration
	Nodes, Queued    int

	// Started, if set, is called when set-up is over and measuring begins.
	Started func()
	// Progress, if set, is given the number of operations so far, once a second.
	Progress func(operations int64)
}

// Defaults are the options that published figures were measured with.
func Defaults() Options {
	return Options{
		Protocol: Native, Prefix: "muster-bench", Clients: 64, Connections: 12, Duration: 10 * time.Second,
		Keys: 100_000, ValueBytes: 256, Rounds: 3, RanksPerHost: 8, TTL: 10 * time.Second, Nodes: 1000, Queued: 10_000,
	}
}

// The bounds of a run.
const (
	maxClients  = 1 << 20
	MaxDuration = time.Hour
	// grace is what set-up and checking may take on top of the duration.
	grace = 2 * time.Minute
)

// Result is what a run measured. The percentiles are of one operation, or for
// barrier and join, of one whole round.
type Result struct {
	Work       string  `json:"work"`
	Protocol   string  `json:"protocol"`
	Clients    int     `json:"clients"`
	Operations int64   `json:"operations"`
	Seconds    float64 `json:"seconds"`
	PerSecond  float64 `json:"per_second"`
	P50Millis  float64 `json:"p50_ms"`
	P99Millis  float64 `json:"p99_ms"`
	MaxMillis  float64 `json:"max_ms"`
	// Refused counts the writes that the server shed, and that were sent again.
	Refused int64 `json:"refused"`
	// Lost counts the leases that ended although renewed, or the acknowledged
	// writes that were not there afterwards.
	Lost    int64    `json:"lost"`
	Details []Detail `json:"details,omitempty"`
}

// Detail is the timing of something beside a work's own operations.
type Detail struct {
	What      string  `json:"what"`
	P50Millis float64 `json:"p50_ms"`
	P99Millis float64 `json:"p99_ms"`
	MaxMillis float64 `json:"max_ms"`
}

var works = map[string]func(*run, context.Context) error{
	"put": (*run).put, "get": (*run).get, "add": (*run).add, "wake": (*run).wake,
	"barrier": (*run).barrier, "join": (*run).join, "leases": (*run).leases, "failover": (*run).failover,
	"jobs": (*run).jobs, "submit": (*run).submit,
}

// Works names what Run can do.
func Works() []string { return slices.Sorted(maps.Keys(works)) }

// run is one measurement under way.
type run struct {
	Options
	value []byte
	conns []conn

	began         time.Time
	elapsed       time.Duration
	latencies     histogram
	operations    atomic.Int64
	refused, lost atomic.Int64
	details       []Detail
}

// Run measures one work. Any failed operation fails the run.
func Run(ctx context.Context, work string, options Options) (Result, error) {
	if err := options.check(work); err != nil {
		return Result{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, options.Duration+grace)
	defer cancel()
	r := &run{Options: options, value: []byte(strings.Repeat("v", options.ValueBytes))}
	r.Prefix = fmt.Sprintf("%s/%x", r.Prefix, time.Now().UnixNano())
	defer r.disconnect()
	stopReporting := r.reportProgress()
	err := works[work](r, ctx)
	stopReporting()
	if err == nil && !r.Keep && len(r.conns) > 0 {
		err = r.conns[0].clear(ctx)
	}
	return Result{
		Work: work, Protocol: r.Protocol, Clients: r.Clients, Operations: r.operations.Load(),
		Seconds: r.elapsed.Seconds(), PerSecond: float64(r.operations.Load()) / max(r.elapsed.Seconds(), 1e-9),
		P50Millis: r.latencies.millis(0.5), P99Millis: r.latencies.millis(0.99), MaxMillis: r.latencies.millis(1),
		Refused: r.refused.Load(), Lost: r.lost.Load(), Details: r.details,
	}, err
}

func (o Options) check(work string) error {
	switch {
	case works[work] == nil:
		return fmt.Errorf("there is no work %q; choose one of %s", work, strings.Join(Works(), ", "))
	case !slices.Contains(Protocols, o.Protocol):
		return fmt.Errorf("there is no protocol %q; choose one of %s", o.Protocol, strings.Join(Protocols, ", "))
	case slices.Contains([]string{"join", "jobs", "submit"}, work) && o.Protocol != Native, work == "leases" &&
		o.Protocol == TCPStore:
		return fmt.Errorf("the %s protocol has no %s", o.Protocol, work)
	case len(o.Endpoints) == 0:
		return errors.New("no endpoints were given")
	case o.Clients < 1 || o.Clients > maxClients:
		return fmt.Errorf("the number of clients must be from 1 to %d", maxClients)
	case o.Duration <= 0 || o.Duration > MaxDuration:
		return fmt.Errorf("the duration must be positive and at most %v", MaxDuration)
	case min(o.Connections, o.Keys, o.Rounds, o.RanksPerHost) < 1 || o.TTL < time.Second:
		return errors.New("connections, keys, rounds and ranks per host must be at least 1, and the TTL at least 1s")
	case work == "jobs" && (o.Nodes < 1 || o.Queued < 0):
		return errors.New("there must be at least one node, and the queue cannot be negative")
	case o.Count < 0 || o.ValueBytes < 0 || o.ValueBytes > 8<<20:
		return errors.New("the count cannot be negative, and values must be from 0 bytes to 8 MiB")
	}
	return nil
}

func (r *run) reportProgress() (stop func()) {
	done, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for tick := time.Tick(time.Second); r.Progress != nil; {
			select {
			case <-tick:
				r.Progress(r.operations.Load())
			case <-done:
				return
			}
		}
	}()
	return func() { close(done); <-stopped }
}

// measure times the part of a work that counts.
func (r *run) measure(part func() error) error {
	if r.Started != nil && r.began.IsZero() {
		r.Started()
	}
	r.began = time.Now()
	err := part()
	r.elapsed += time.Since(r.began)
	return err
}

func (r *run) timeIsUp() bool { return time.Since(r.began) >= r.Duration }

// setUpWidth is how many set-up steps run at once.
const setUpWidth = 128

// each runs step(0..n-1), at most width at a time, until one fails.
func each(ctx context.Context, n, width int, step func(ctx context.Context, i int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for range min(n, width) {
		group.Go(func() error {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				if err := step(ctx, i); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}
