package simulation

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/internal/tools/chaos/workload"
	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/server/disk"
)

const (
	// Faults begin within scheduleLength, in up to maxWaves groups.
	scheduleLength = 6 * time.Second
	maxWaves       = 4
	// The faults of a wave begin within waveLength of each other, which is about what a failover takes.
	minWaveFaults, maxWaveFaults = 2, 4
	waveLength                   = 600 * time.Millisecond
	// One fault in longOneIn outlasts the TTL of the renewed leases, and the 7 s for which a member holds a call.
	longOneIn = 25
	longFault = 9 * time.Second
)

// schedule is a cluster, its load and its faults.
type schedule struct {
	seed              uint64
	size              int
	latency, syncTime time.Duration
	logStore          string
	snapshotCount     uint64
	burst, period     time.Duration
	steps             []step
}

// step is one fault, in force from at until at+length, on the workloads' clock.
type step struct {
	fault      string
	at, length time.Duration
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)+1))
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// baseSchedule is for faults that a test chooses. Those at a few milliseconds past a period strike in a burst.
func baseSchedule(steps ...step) schedule {
	return schedule{
		size: 3, snapshotCount: 200, burst: 8 * time.Millisecond, period: 300 * time.Millisecond, steps: steps,
	}
}

func drawSchedule(seed uint64) schedule {
	random := rand.New(rand.NewPCG(seed, 0))
	s := schedule{
		seed:          seed,
		size:          pick(random, 3, 3, 5),
		latency:       pick(random, 50*time.Microsecond, 200*time.Microsecond, time.Millisecond),
		syncTime:      pick(random, 100*time.Microsecond, time.Millisecond, 5*time.Millisecond),
		logStore:      pick(random, disk.WAL, disk.WAL, disk.WAL, disk.WAL, disk.WAL, disk.Bolt),
		snapshotCount: pick[uint64](random, 40, 120, 400),
		period:        between(random, 200*time.Millisecond, 500*time.Millisecond),
	}
	s.burst = s.period / 50
	for range 2 + random.IntN(maxWaves-1) {
		wave := between(random, s.period, scheduleLength-waveLength)
		for range minWaveFaults + random.IntN(maxWaveFaults-minWaveFaults+1) {
			s.steps = append(s.steps, s.drawStep(random, wave))
		}
	}
	slices.SortFunc(s.steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })
	return s
}

func (s schedule) drawStep(random *rand.Rand, wave time.Duration) step {
	f := pick(random, faults...)
	drawn := step{fault: f.name, at: wave + between(random, 0, waveLength)}
	// Most faults strike while many calls are in flight.
	if random.IntN(4) > 0 {
		drawn.at = drawn.at.Truncate(s.period) + between(random, 0, s.burst)
	}
	drawn.length = between(random, time.Millisecond, pick(random, 300*time.Millisecond, time.Second, 3*time.Second))
	if random.IntN(longOneIn) == 0 {
		drawn.length = longFault
	}
	drawn.length = min(drawn.length, cmp.Or(f.maxLength, longFault))
	return drawn
}

func (s schedule) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%d members on %s, latency %v, syncs of %v, a snapshot every %d entries",
		s.size, cmp.Or(s.logStore, disk.WAL), s.latency, s.syncTime, s.snapshotCount)
	for _, step := range s.steps {
		fmt.Fprintf(&text, "\n%7.3fs to %6.3fs  %s", step.at.Seconds(), (step.at + step.length).Seconds(), step.fault)
	}
	return text.String()
}

func (s schedule) cluster() simcluster.Config {
	return simcluster.Config{
		Size: s.size, Latency: s.latency, SyncTime: s.syncTime, Adjust: snapshotsEvery(s.snapshotCount, s.logStore),
	}
}

// play does each fault on a goroutine of its own, and returns when all are over.
func (s schedule) play(t *testing.T, c *simcluster.Cluster, load *workload.Run) {
	var playing sync.WaitGroup
	replacing := wake.NewLock()
	for i, step := range s.steps {
		playing.Go(func() {
			time.Sleep(step.at - load.Now())
			scene := newScene(t, c, rand.New(rand.NewPCG(s.seed, uint64(i+1))), step.length)
			scene.replacing = replacing
			c.Logger.Info("FAULT "+step.fault, "at", load.Now(), "leader", scene.leader, "others", scene.followers)
			assert.NoError(t, faultNamed(step.fault).play(scene), step.fault)
			c.Logger.Info("END of "+step.fault, "at", load.Now())
		})
	}
	playing.Wait()
}

func TestASeedFixesItsScheduleAndFaultsOverlap(t *testing.T) {
	drawn, overlapping := map[string]bool{}, 0
	const seeds = 200
	for seed := range uint64(seeds) {
		s := drawSchedule(seed)
		assert.Equal(t, s, drawSchedule(seed))
		overlaps := false
		for i, step := range s.steps {
			drawn[step.fault] = true
			overlaps = overlaps || i > 0 && step.at < s.steps[i-1].at+s.steps[i-1].length
		}
		if overlaps {
			overlapping++
		}
	}
	assert.Len(t, drawn, len(faults))
	assert.Greater(t, overlapping, seeds*9/10)
}
