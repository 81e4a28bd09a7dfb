package clustertest

import (
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/chaos/check"
	"github.com/muster/muster/internal/chaos/fault"
	"github.com/muster/muster/internal/chaos/workload"
	"github.com/muster/muster/internal/needs"
)

func TestLinearizableThroughFailover(t *testing.T) {
	faults := slices.DeleteFunc(fault.All(), func(f fault.Fault) bool {
		return f.Name != "kill-leader" && f.Name != "isolate-leader-silently"
	})
	require.Len(t, faults, 2)
	checkUnderFaults(t, startCluster(t, 3), faults, 1)
}

func TestLinearizableUnderEveryFault(t *testing.T) {
	needs.Long(t)
	t.Run("three members", func(t *testing.T) {
		checkUnderFaults(t, startCluster(t, 3), fault.All(), 2)
	})
	t.Run("three members on Bolt with constant snapshots", func(t *testing.T) {
		checkUnderFaults(t, startCluster(t, 3, "--log-store=bolt", "--snapshot-count=30"), fault.All(), 4)
	})
	t.Run("five members with frequent snapshots", func(t *testing.T) {
		checkUnderFaults(t, startCluster(t, 5, "--snapshot-count=200"), fault.All(), 3)
	})
}

// checkUnderFaults runs every native operation through each fault in turn. The
// seed fixes the order of the faults and each caller's choices, not the timing.
func checkUnderFaults(t *testing.T, c *cluster, faults []fault.Fault, seed uint64) {
	t.Helper()
	const (
		// faultLength outlasts an election, so that both sides of a cut have time to act.
		faultLength   = 1500 * time.Millisecond
		writesPerStep = 200
		minOfEachKind = 10
	)
	// Clients that roam test failover. Those tied to one member keep asking it
	// when it is cut off, deposed or behind.
	config := workload.Config{Seed: seed}
	for _, m := range c.Members {
		roaming, tied := c.client(), c.client(m)
		config.Callers = append(config.Callers, roaming, roaming, tied)
		config.Watchers = append(config.Watchers, roaming, tied)
	}
	load, err := workload.Start(t.Context(), config)
	require.NoError(t, err)
	progress := func(when string) {
		target := load.Writes() + writesPerStep
		eventually(t, "writes succeed "+when, func() bool { return load.Writes() >= target })
	}

	progress("at the start")
	random := rand.New(rand.NewPCG(seed, 0))
	for _, i := range random.Perm(len(faults)) {
		f, began := faults[i], time.Now()
		t.Log(f.Name)
		injected, err := f.Inject(patient(t), c.Cluster, random)
		require.NoError(t, err)
		if !f.Outage {
			progress("during: " + f.Name)
		}
		time.Sleep(faultLength - time.Since(began))
		require.NoError(t, injected.Mend(patient(t)), "after: %s", f.Name)
		progress("after: " + f.Name)
	}
	history, err := load.Finish(patient(t))
	require.NoError(t, err)
	c.waitConverged()
	c.KillAll() // The search needs the processor.

	outcomes := map[check.Outcome]int{}
	for _, o := range history.Operations {
		outcomes[o.Outcome()]++
	}
	t.Logf("%d calls answered, %d without effect, %d of unknown outcome",
		outcomes[check.Answered], outcomes[check.NoEffect], outcomes[check.Unknown])
	assert.NoError(t, check.Enough(history.Operations, workload.Names(), minOfEachKind))
	assert.NoError(t, check.RevisionsAdvance(history.Operations))
	assert.NoError(t, check.Watches(history))
	began := time.Now()
	err = check.Linearizable(history.Operations, patience)
	t.Logf("searched for %v", time.Since(began).Round(time.Millisecond))
	if violation, ok := errors.AsType[*check.NotLinearizableError](err); ok {
		page, err := os.CreateTemp("", "muster-history-*.html")
		require.NoError(t, err)
		require.NoError(t, errors.Join(violation.Draw(page), page.Close()))
		t.Logf("the history is drawn in %s", page.Name())
	}
	require.NoError(t, err)
}
