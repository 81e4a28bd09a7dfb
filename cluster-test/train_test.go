package clustertest

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
	pb "github.com/muster/muster/proto/muster/v1"
)

// execPython returns the shell command that becomes a Python script of this checkout.
func execPython(t *testing.T, script string) string {
	t.Helper()
	path, err := filepath.Abs(filepath.Join(moduleRoot, script))
	require.NoError(t, err)
	return fmt.Sprintf(`OMP_NUM_THREADS=1 exec %q %q`, needs.Torch(t), path)
}

// requireSameWeights waits for the nodes to succeed, with so many ranks at the end.
func requireSameWeights(t *testing.T, ranks int, nodes ...*process) {
	t.Helper()
	var digests []string
	for _, node := range nodes {
		digests = append(digests, allMatches(fmt.Sprintf(`of %d finished: .* weights (\w+)`, ranks), node.succeed())...)
	}
	require.Len(t, digests, ranks)
	require.Len(t, slices.Compact(digests), 1, "the ranks' weights differ")
}

// trainThroughFaults loses the leader while one node's ranks wait in the store for
// the other's, and loses the next leader in the middle of training.
func trainThroughFaults(t *testing.T, j *job, first, late *process, lose func(*testbed.Member), regain func(*testbed.Member)) {
	leader := j.leader()
	eventually(t, "ranks wait in the store", func() bool {
		resp, err := leader.Ask(testContext(t), &pb.Request{Body: &pb.Request_ListWaits{ListWaits: &pb.ListWaits{}}})
		return err == nil && resp.GetWaits().GetTotal() > 0
	})
	leader = j.leader()
	lose(leader)
	j.open("start")

	// One rank is held, so that the training outlasts the repair however slow it is.
	first.waitLine(`step 20: loss`)
	held := late.rankPID(1)
	require.NoError(t, syscall.Kill(held, syscall.SIGSTOP))
	regain(leader)
	j.waitHealthy()
	lose(j.leader())
	require.NotContains(t, first.Stdout(), "finished")
	require.NoError(t, syscall.Kill(held, syscall.SIGCONT))

	requireSameWeights(t, 3, first, late)
	assert.Equal(t, []string{"1", "1", "1"}, allMatches(`in round (\d+)`, first.Stdout()+late.Stdout()), "no rank may restart")
}

func gatedTraining(t *testing.T) string {
	return `[ $GROUP_RANK = 0 ] || gate start; ` + execPython(t, "examples/train.py") + " --step-seconds 0.02"
}

func TestTrainingSurvivesKilledLeaders(t *testing.T) {
	t.Parallel()
	script := gatedTraining(t)
	for _, store := range []string{"rank0", "local"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			j := startCluster(t, 3).job(script, "--nnodes", "2", "--store", store)
			trainThroughFaults(t, j, j.node("a", "--nproc-per-node", "2"), j.node("b"),
				(*testbed.Member).Kill, func(*testbed.Member) { j.restart() })
		})
	}
}

func TestTrainingSurvivesUnpluggedLeaders(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	script := gatedTraining(t)
	for _, store := range []string{"rank0", "local"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			hosts := startHosts(t, "store1", "store2", "store3", "gpu1", "gpu2")
			// As on Debian, a host's own name is a loopback address, and it knows no other.
			for _, host := range hosts[3:] {
				require.NoError(t, host.SetEtcHosts("127.0.1.1 "+host.Name+"\n"))
			}
			j := startClusterOn(t, hosts[:3]).job(script, "--nnodes", "2", "--store", store)
			first, late := j.nodeOn(hosts[3], "--nproc-per-node", "2"), j.nodeOn(hosts[4])
			trainThroughFaults(t, j, first, late,
				func(m *testbed.Member) { require.NoError(t, m.Host.Unplug()) },
				func(m *testbed.Member) { require.NoError(t, m.Host.Plug()) })
			assert.Contains(t, late.Stderr(), "the store is at "+map[string]string{"rank0": hosts[3].IP, "local": "127.0.0.1"}[store]+":")
		})
	}
}

// resumableTraining trains for as many steps as the file "steps" says at its start.
func resumableTraining(t *testing.T) string {
	return execPython(t, "examples/train.py") + ` --checkpoint "$DIR/model.pt" --steps $(cat "$DIR/steps") --step-seconds 0.02`
}

// finishSoon waits for a checkpoint, and has the next round train a little further.
func finishSoon(j *job, rank0 *process) {
	rank0.waitLine(`step 20: loss`)
	steps := allMatches(`step (\d+): loss`, rank0.Stdout())
	latest, err := strconv.Atoi(steps[len(steps)-1])
	require.NoError(j.t, err)
	j.write("steps", strconv.Itoa(latest+150))
}

func TestTrainingSurvivesRankZerosNode(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	script := resumableTraining(t)
	for name, withLeader := range map[string]bool{"alone": false, "with the leader": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := startCluster(t, 3).job(script, "--nnodes", "2:3", "--max-restarts", "1")
			j.write("steps", "1000000")
			a, b, c := j.node("a"), j.node("b"), j.node("c")
			leader := j.leader()
			finishSoon(j, a)
			a.Kill()
			if withLeader {
				leader.Kill()
			}
			requireSameWeights(t, 2, b, c)
			assert.Regexp(t, `rank 0 of 2 starts after step [1-9]`, b.Stdout())
			assert.Regexp(t, `round 1 ended: .*\ba \(rank 0\)`, c.Stderr())
		})
	}
}

func TestTrainingGrowsWhenANodeArrives(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(resumableTraining(t), "--nnodes", "1:2", "--max-restarts", "0", "--last-call", "0s")
	j.write("steps", "1000000")
	a := j.node("a")
	finishSoon(j, a)
	b := j.node("b")
	requireSameWeights(t, 2, a, b)
	assert.Regexp(t, `rank 1 of 2 starts after step [1-9]`, b.Stdout())
	assert.Contains(t, a.Stderr(), "round 1 ended: more nodes arrived")
}

func TestFixedJobSurvivesANodeCutFromTheStore(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	const ttl = 3 * time.Second
	j := startCluster(t, 1).job(execPython(t, "examples/train.py")+" --step-seconds 0.05", "--nnodes", "2", "--store", "local")
	a, b := j.nodeApart("a"), j.node("b", "--node-ttl", ttl.String())
	a.waitLine(`step 20: loss`)
	j.Members[0].Clients().BlackHole()
	outage := time.After(3 * ttl)
	a.waitLine(`the lease of b \(rank 1\) has expired; the round goes on`)
	<-outage
	j.Heal()
	requireSameWeights(t, 2, a, b)
}

func TestTwentyRestartsWithASlowRank(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 3).job(execPython(t, "cluster-test/testdata/restarts.py")+" 20", "--nnodes", "2", "--max-restarts", "20")
	a, b := j.node("a"), j.node("b")
	for round := 1; round <= 21; round++ {
		a.waitLine(fmt.Sprintf(`\] round %d agreed`, round))
	}
	a.succeed()
	b.succeed()
	assert.Equal(t, slices.Repeat([]string{"rank 1 on b exited with status 7"}, 20), allMatches(`ended: (.*)`, a.Stderr()))
}

func TestFrozenRankIsNamed(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(execPython(t, "cluster-test/testdata/progress.py"),
		"--nnodes", "2", "--max-restarts", "1", "--progress-timeout", "5s")
	a, b := j.node("a"), j.node("b")
	b.waitLine(`under way`)
	frozen := b.rankPID(1)
	require.NoError(t, syscall.Kill(frozen, syscall.SIGSTOP))
	a.succeed()
	b.succeed()
	assert.Regexp(t, `round 1 ended: rank 1 on b was stopped by a signal and made no progress for [\d.]+s\n`, a.Stderr())
	requireGone(t, frozen)
}

func TestSubgroupFormsAfterAGarbageCollection(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	script := execPython(t, "cluster-test/testdata/collected_store.py")
	output := startCluster(t, 1).job(script, "--nproc-per-node", "2").node("a").succeed()
	assert.Equal(t, []string{"3", "3"}, allMatches(`sum (\d+)`, output))
}
