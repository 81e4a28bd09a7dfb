package clustertest

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestLargeJobIsNotStarvedOnRealAgents(t *testing.T) {
	t.Parallel()
	f := startFleet(t)
	const gpus = 3 * gpusPerAgent
	for i := range gpus {
		f.awaitRunning(f.submit(f.scriptJob(fmt.Sprint("old", i), 1, 1, fmt.Sprint("gate old", i))), 1)
	}
	f.submit(f.scriptJob("large", 3, gpusPerAgent, `touch "$DIR/large"`))
	for i := range gpus {
		// Each of these would fit at once, and fails if it gets in ahead.
		f.submit(f.scriptJob(fmt.Sprint("new", i), 1, 1, `test -e "$DIR/large"`))
		if i == 2 {
			why := start(t, f.muster("job", "why", "new0")).succeed()
			assert.Regexp(t, `(?s)number 2 in the queue.*is held for large.*large +queued`, why)
			assert.Contains(t, start(t, f.muster("job", "why", "large")).succeed(), "GPU shortfall: 4")
		}
		f.open(fmt.Sprint("old", i))
		f.awaitEnd(fmt.Sprint("old", i), pb.JobState_JOB_STATE_SUCCEEDED)
	}
	f.awaitEnd("large", pb.JobState_JOB_STATE_SUCCEEDED)
	for i := range gpus {
		f.awaitEnd(fmt.Sprint("new", i), pb.JobState_JOB_STATE_SUCCEEDED)
	}
}

func TestClusterOpenToOtherHostsRefusesAgents(t *testing.T) {
	t.Parallel()
	hosts := startHosts(t, "h1")
	ended := run(t, startClusterOn(t, hosts).musterOn(hosts[0], "agent", "--work-dir", t.TempDir()))
	require.NotZero(t, ended.status)
	assert.Regexp(t, "takes no jobs or agents.*--unsafe-open-jobs", ended.stderr)
}
