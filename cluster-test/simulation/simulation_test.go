package simulation

import (
	"context"
	"flag"
	"fmt"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/chaos/workload"
	"github.com/muster/muster/internal/util/wake"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of TestSchedules")
	seedCount = flag.Uint64("seeds", 6, "how many seeds TestSchedules runs, unless -duration is given")
	duration  = flag.Duration("duration", 0, "for how much real time TestSchedules begins one seed after another")
)

// searchLimit bounds the search for a linearization, in real time.
const searchLimit = time.Minute

func TestSchedules(t *testing.T) {
	// A member that panics ends the test binary. The label in its stack then names the seed.
	t.Setenv("GODEBUG", "tracebacklabels=1")
	// A schedule keeps little, and would spend a fifth of its time collecting.
	defer debug.SetGCPercent(debug.SetGCPercent(600))
	began := time.Now()
	var begun, passed, faults, calls atomic.Uint64
	more := func(n uint64) bool {
		if *duration > 0 {
			return time.Since(began) < *duration
		}
		return n < *seedCount
	}
	var workers sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for n := begun.Add(1) - 1; more(n) && !t.Failed(); n = begun.Add(1) - 1 {
				s := drawSchedule(*firstSeed + n)
				pprof.Do(t.Context(), pprof.Labels("seed", fmt.Sprint(s.seed)), func(context.Context) {
					if t.Run(fmt.Sprint("seed=", s.seed), func(t *testing.T) { calls.Add(uint64(s.requirePass(t))) }) {
						passed.Add(1)
						faults.Add(uint64(len(s.steps)))
					}
				})
			}
		})
	}
	workers.Wait()
	fmt.Printf("%d schedules passed in %v, from seed %d, with %d faults and %d calls\n",
		passed.Load(), time.Since(began).Round(time.Second), *firstSeed, faults.Load(), calls.Load())
}

func TestLinearizableThroughFailover(t *testing.T) {
	t.Parallel()
	baseSchedule(
		step{"kill-leader", 2104 * time.Millisecond, 2 * time.Second},
		step{"isolate-leader-silently", 6004 * time.Millisecond, 2 * time.Second},
	).requirePass(t)
}

// A member gives its callers up after 7 s, and etcd's Go client then decides whether to send their writes again.
func TestLinearizableThroughOutagesLongerThanACallIsHeld(t *testing.T) {
	t.Parallel()
	baseSchedule(
		step{"freeze-followers", 904 * time.Millisecond, longFault},
		step{"cut-to-leader-silently", 12004 * time.Millisecond, longFault},
	).requirePass(t)
}

func TestLinearizableThroughChangesOfMembers(t *testing.T) {
	t.Parallel()
	baseSchedule(
		step{"replace-leader", time.Second, time.Second},
		step{"replace-follower", 3 * time.Second, time.Second},
		step{"kill-leader", 3*time.Second + time.Millisecond, time.Second},
		step{"replace-follower", 6 * time.Second, time.Second},
	).requirePass(t)
}

// requirePass returns how many calls the workloads made.
func (s schedule) requirePass(t *testing.T) (calls int) {
	t.Cleanup(func() {
		if t.Failed() && s.seed != 0 {
			t.Logf("seed %d: %s", s.seed, s)
			t.Logf("to run it again: go test ./cluster-test/simulation -run TestSchedules -count 50 -seeds 1 -seed %d",
				s.seed)
		}
	})
	findings := judge(t, s.cluster(), func(t *testing.T, c *simcluster.Cluster) *workload.Run {
		load := s.run(t, c, connectAll(t, c))
		over := load.Now()
		awaitEnough(c, load)
		t.Logf("%d calls; served again at %v, and enough to judge at %v", len(load.Samples()), over, load.Now())
		calls = len(load.Samples())
		return load
	})
	requireAllPass(t, findings)
	return calls
}

// run starts the workloads, plays the faults, and requires that every member and client is then served again.
func (s schedule) run(t *testing.T, c *simcluster.Cluster, clients []driver.Client) *workload.Run {
	config := workload.Config{Clients: clients, Seed: s.seed, Burst: s.burst, Period: s.period}
	load, err := workload.Start(t.Context(), config)
	require.NoError(t, err)
	s.play(t, c, load)
	for _, m := range c.Members {
		require.True(t, m.Running(), "%s is down after the faults", m)
	}
	c.WaitHealthy()
	require.NoError(t, load.AwaitService(c.Context()))
	return load
}

// awaitEnough keeps the load going until every check has something to judge. If none comes, the checks say so.
func awaitEnough(c *simcluster.Cluster, load *workload.Run) {
	for ctx := c.Context(); !load.HasEnough() && wake.After(ctx, 500*time.Millisecond); {
	}
}

func connectAll(t *testing.T, c *simcluster.Cluster) []driver.Client {
	cluster := driver.Cluster{Endpoints: c.Endpoints(), Dial: c.Clients.Dial}
	for _, m := range c.Members {
		cluster.Names = append(cluster.Names, m.Name)
	}
	for host := range driver.Hosts {
		proxy := driver.Proxy{Name: fmt.Sprint("proxy", host+1)}
		proxy.RPCAddr, proxy.TorchAddr = c.StartProxy(driver.Namespace)
		cluster.Proxies = append(cluster.Proxies, proxy)
	}
	clients, err := cluster.ConnectAll()
	t.Cleanup(clients.Close)
	require.NoError(t, err)
	return clients
}

// scenario starts workloads on a cluster, and returns when they have run for long enough.
type scenario = func(*testing.T, *simcluster.Cluster) *workload.Run

// judge finishes the workloads that run returns, requires equal states, and returns the findings by promise.
func judge(t *testing.T, config simcluster.Config, run scenario) map[string]check.Finding {
	var load *workload.Run
	var history *check.History
	simcluster.Test(t, config, func(t *testing.T, c *simcluster.Cluster) {
		load = run(t, c)
		var err error
		history, err = load.Finish(c.Context())
		assert.NoError(t, err)
		c.WaitConverged()
	})
	// Outside the bubble, where the search's limit is in real time.
	findings := map[string]check.Finding{}
	for _, finding := range load.Judge(history, searchLimit) {
		findings[finding.Promise] = finding
	}
	return findings
}

func requireAllPass(t *testing.T, findings map[string]check.Finding) {
	require.Contains(t, findings, workload.WaitsWake)
	for _, finding := range findings {
		if finding.Verdict != check.Pass {
			t.Error(finding)
		}
	}
}
