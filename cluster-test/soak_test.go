package clustertest

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/tools/chaos"
	"github.com/muster/muster/internal/tools/chaos/schedule"
)

const (
	soakSeeds   = 30
	soakLength  = 30 * time.Minute
	soakCalls   = 1_000_000
	soakPerSeed = 45 * time.Second
	// soakTeams is four times the usual, so that batches are deep.
	soakTeams = 16
)

// soak hands out seeds until the totals are reached, or one has failed.
type soak struct {
	sync.Mutex
	next                                 uint64
	length                               time.Duration
	seeds, answered, unknown             int
	faults, leaders, snapshots, installs int
}

// TestSoak is "make soak".
func TestSoak(t *testing.T) {
	first := os.Getenv("MUSTER_TEST_SOAK")
	if first == "" {
		t.Skip("takes half an hour: run make soak")
	}
	var s soak
	var err error
	s.next, err = strconv.ParseUint(first, 10, 64)
	require.NoError(t, err, "the first seed")
	t.Cleanup(func() {
		t.Logf("passed: %d seeds in %v of runs; %d calls answered and %d of unknown outcome; %d faults, %d changes of leader, %d snapshots saved and %d installed",
			s.seeds, s.length.Round(time.Second), s.answered, s.unknown, s.faults, s.leaders, s.snapshots, s.installs)
	})
	// -parallel says how many of these run at once. Those that come later find nothing left.
	for worker := range runtime.NumCPU() {
		t.Run(fmt.Sprint("worker ", worker), func(worker *testing.T) {
			worker.Parallel()
			for seed, ok := s.take(); ok && !t.Failed(); seed, ok = s.take() {
				s.add(passChaos(worker, soakConfig(seed)))
			}
		})
	}
}

// soakConfig gives every third seed five members, and every fourth Bolt.
func soakConfig(seed uint64) chaos.Config {
	config := chaos.Config{Seed: seed, Members: 3, Teams: soakTeams, Schedule: schedule.Draw(seed, soakPerSeed, chaos.Faults(false))}
	if seed%3 == 0 {
		config.Members = 5
	}
	if seed%4 == 0 {
		config.LogStore = "bolt"
	}
	return config
}

func (s *soak) take() (seed uint64, ok bool) {
	s.Lock()
	defer s.Unlock()
	s.next++
	return s.next - 1, s.seeds < soakSeeds || s.length < soakLength || s.answered < soakCalls
}

func (s *soak) add(result *chaos.Result) {
	s.Lock()
	defer s.Unlock()
	answered, unknown := result.Calls()
	s.seeds++
	s.length += result.Length
	s.answered += answered
	s.unknown += unknown
	s.faults += len(result.Faults)
	s.leaders += len(result.Leaders()) - 1
	s.snapshots += result.Snapshots
	s.installs += result.Installs
}
