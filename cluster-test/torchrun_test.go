package clustertest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

// installPackage installs python/ as a user would, but into a directory of its own.
var installPackage = sync.OnceValues(func() (string, error) {
	source, site := filepath.Join(binaryDir, "python"), filepath.Join(binaryDir, "site")
	// pip builds in the source tree, and would install what an earlier build left there.
	if err := os.CopyFS(source, os.DirFS(filepath.Join(moduleRoot, "python"))); err != nil {
		return "", err
	}
	if err := os.RemoveAll(filepath.Join(source, "build")); err != nil {
		return "", err
	}
	pip := exec.Command(os.Getenv("MUSTER_TEST_PYTHON"), "-m", "pip", "install", "--no-build-isolation", "--no-index",
		"--target", site, source)
	if output, err := pip.CombinedOutput(); err != nil {
		return "", fmt.Errorf("install the Python package: %w\n%s", err, output)
	}
	return site, nil
})

// torchrun starts a node of the job under torchrun, to which the job's flags then
// go. conf is for --rdzv-conf.
func (j *job) torchrun(name string, conf ...string) *process {
	j.t.Helper()
	return j.torchrunVia(j.Endpoints(), name, conf...)
}

func (j *job) torchrunVia(endpoints []string, name string, conf ...string) *process {
	j.t.Helper()
	return start(j.t, j.torchrunCommand(endpoints, name, conf...))
}

func (j *job) torchrunCommand(endpoints []string, name string, conf ...string) *exec.Cmd {
	j.t.Helper()
	python := needs.Torch(j.t)
	site, err := installPackage()
	require.NoError(j.t, err)
	// The script goes in a file, since torchrun would turn the $$ in an argument into $.
	asRun := j.args(name, nil)
	j.write(name+".sh", asRun[slices.Index(asRun, "-c")+1])
	args := slices.Concat([]string{
		"--rdzv-backend=muster", "--rdzv-endpoint=" + strings.Join(endpoints, ","), "--rdzv-id=job",
		"--rdzv-conf=" + strings.Join(append(conf, "node_name="+name), ","), "--no-python",
	}, j.flags, []string{"sh", "-c", `. "$0/$1.sh"`, j.dir, name})
	return withEnv(exec.Command(filepath.Join(filepath.Dir(python), "torchrun"), args...),
		"PYTHONPATH="+site, "PATH="+filepath.Dir(binary(j.t))+":"+os.Getenv("PATH"), "TMPDIR="+j.dir)
}

// sidecarPID returns the id of the muster process that a torchrun has started.
func (p *process) sidecarPID() int {
	p.t.Helper()
	found, err := exec.Command(needs.Program(p.t, "pgrep"), "-P", strconv.Itoa(p.PID()), "-x", "muster").Output()
	require.NoError(p.t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(found)))
	require.NoError(p.t, err)
	return pid
}

// requireDead is for an orphan, which may stay a zombie where nothing reaps those.
func requireDead(t *testing.T, pid int) {
	t.Helper()
	ps := needs.Program(t, "ps")
	eventually(t, fmt.Sprint("process ", pid, " is dead"), func() bool {
		state, _ := exec.Command(ps, "-o", "stat=", "-p", strconv.Itoa(pid)).Output()
		return len(state) == 0 || strings.Contains(string(state), "Z")
	})
}

func TestTorchrunSurvivesRankZerosNode(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	// The nodes may start far apart, so no training begins until all three are in one round.
	script := `[ $WORLD_SIZE = 3 ] || gate killed; echo "trainer $$ of $WORLD_SIZE"; ` + resumableTraining(t)
	for name, withLeader := range map[string]bool{"alone": false, "with the leader": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := startCluster(t, 3).job(script, "--nnodes=2:3")
			j.write("steps", "1000000")
			a, b, c := j.torchrun("a", "node_rank=0"), j.torchrun("b", "node_rank=1"), j.torchrun("c", "node_rank=2")
			trainer, _ := strconv.Atoi(a.waitLine(`trainer (\d+) of 3`)[1])
			sidecar, leader := a.sidecarPID(), j.leader()
			finishSoon(j, a)
			j.open("killed")
			require.NoError(t, syscall.Kill(sidecar, syscall.SIGKILL)) // first, so that it cannot say goodbye
			require.NoError(t, syscall.Kill(trainer, syscall.SIGKILL))
			a.Kill()
			if withLeader {
				leader.Kill()
			}
			requireSameWeights(t, 2, b, c)
			assert.Regexp(t, `rank 0 of 2 starts after step [1-9]`, b.Stdout())
			assert.Regexp(t, `round \d ended: .*\ba \(rank 0\)`, c.Stderr())
		})
	}
}

func TestTorchrunLogsIn(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`cd /; muster set --prefix vision $NODE ran &&
		! muster set --prefix speech $NODE ran && echo "rank $RANK of $WORLD_SIZE"`, "--nnodes=2")
	const password = "the secret of ana"
	ctx, store := testContext(t), j.client()
	require.NoError(t, errors.Join(
		store.AddUser(ctx, "ana", password), store.AddRole(ctx, "vision"), store.GrantRole(ctx, "ana", "vision"),
		store.GrantPermission(ctx, "vision", client.PrefixPermission(pb.Permission_KIND_READWRITE, "vision")),
	))
	enableAuth(t, store)
	j.write("right", password+"\n")
	j.write("wrong", "a guess\n")
	asAna := func(name, prefix, file string) *process {
		return j.torchrun(name, "user=ana", "prefix="+prefix, "password_file="+filepath.Join(j.dir, file))
	}
	a, b, guesser, intruder := asAna("a", "vision", "right"), asAna("b", "vision", "right"), asAna("c", "vision",
		"wrong"), asAna("d", "speech", "right")
	for _, node := range []*process{a, b} {
		assert.Regexp(t, `rank \d of 2`, node.succeed())
		assert.NotContains(t, node.Stdout()+node.Stderr(), password)
	}
	for node, reason := range map[*process]string{guesser: "password is wrong", intruder: "permission denied"} {
		node.wait()
		assert.Contains(t, node.Stderr(), reason)
		assert.NotContains(t, node.Stdout(), "in round")
	}
}

func TestTorchrunGrowsForFreeAndKeepsASpare(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t,
		1).job(`echo "rank $RANK of $WORLD_SIZE after $TORCHELASTIC_RESTART_COUNT of $TORCHELASTIC_MAX_RESTARTS"; gate end`,
		"--nnodes=1:2", "--nproc-per-node=2", "--max-restarts=0")
	a := j.torchrun("a", "last_call_timeout=0")
	first := a.rankPID(1)
	b := j.torchrun("b")
	b.waitLine(`rank 3 of 4 after 0 of 0`)
	requireGone(t, first)
	spare := j.torchrun("c")
	spare.waitLine(`waiting as a spare`)
	j.open("end")
	assert.Equal(t, []string{"1", "1", "2", "2"}, allMatches(`in round (\d+)`, a.succeed()))
	b.succeed()
	assert.Empty(t, spare.succeed())
}

func TestTorchrunReplacesANodeThatAlwaysFails(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`echo "$NODE is rank $RANK after $TORCHELASTIC_RESTART_COUNT"
		if [ $NODE = b ]; then gate "spare$MUSTER_ROUND"; echo "ECC error" >&2; exit 7; fi`, "--nnodes=2", "--max-restarts=2")
	a, b := j.torchrun("a"), j.torchrun("b")
	b.rankPID(1)
	spare := j.torchrun("c")
	for round := 1; round <= 2; round++ {
		j.waitShown(fmt.Sprintf(`(?s)Round: +%d,.*spare`, round))
		j.open(fmt.Sprint("spare", round))
	}
	assert.Contains(t, spare.succeed(), "c is rank 1 after 2\n")
	// Its workers had succeeded each time, and had to run again.
	assert.Contains(t, a.succeed(), "a is rank 0 after 2\n")
	assert.Contains(t, a.Stderr(),
		"round 1 ended: rank 1 on b exited with status 7\nthe last lines of rank 1:\n  | ECC error\n")
	assert.Contains(t, b.wait().stderr, "this node sits out: it was first to fail in rounds 1 and 2")
}

func TestTorchrunEndsWithTheFirstFailureOnEveryNode(t *testing.T) {
	t.Parallel()
	// Rank 2 fails first but is slow to exit, and rank 3 is slow to stop.
	j := startCluster(t, 1).job(`case $RANK in
		2) gate ready0; gate ready3; echo "out of memory" >&2; touch "$DIR/broken"; gate noticed; exit 3;;
		0) touch "$DIR/ready0"; gate broken; sleep 0.5; echo "peer is gone" >&2; touch "$DIR/noticed"; exit 1;;
		3) trap 'gate reported; exit 1' TERM; touch "$DIR/ready3";;
		esac; gate never`, "--nnodes=2", "--nproc-per-node=2")
	a, b := j.torchrun("a"), j.torchrun("b")
	const report = "run \"job\" failed: rank 2 on b exited with status 3\nthe last lines of rank 2:\n  | out of memory\n"
	j.awaitRunState("FAILED")
	j.open("reported")
	for _, node := range []*process{a, b} {
		ended := node.wait()
		assert.Equal(t, 1, ended.status)
		assert.True(t, strings.HasSuffix(ended.stderr, report), "the report must come last")
	}
}

func TestTorchrunNamesAFrozenRankAndChecksHealth(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`[ $MUSTER_ROUND = 1 ] || exit 0
		echo "under way" >&2; while :; do touch "$MUSTER_PROGRESS_FILE"; sleep 0.1; done`,
		"--nnodes=1", "--max-restarts=1", "--tee=2")
	a := j.torchrun("a", "progress_timeout=4",
		fmt.Sprintf("health_check=echo checked >>%q", filepath.Join(j.dir, "checks")))
	a.waitLine(`under way`)
	frozen := a.rankPID(1)
	require.NoError(t, syscall.Kill(frozen, syscall.SIGSTOP))
	a.succeed()
	assert.Regexp(t,
		`round 1 ended: rank 0 on a was stopped by a signal and made no progress for [\d.]+s\n.*\n  \| under way\n`,
		a.Stderr())
	assert.NotContains(t, a.Stderr(), "forcefully")
	checks, err := os.ReadFile(filepath.Join(j.dir, "checks"))
	require.NoError(t, err)
	assert.Equal(t, "checked\nchecked\n", string(checks))
}

func TestTorchrunStopsAFencedNodesWorkers(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`gate end`, "--nnodes=1:2")
	a := j.torchrunVia(j.HostEndpoints(), "a", "last_call=0")
	a.rankPID(1)
	b := j.torchrun("b", "node_ttl=5")
	fenced := b.rankPID(2)
	j.Members[0].Clients().BlackHole()
	a.waitLine(`round 2 ended: contact was lost with b \(rank 1\)`)
	a.rankPID(3)
	j.Heal()
	requireGone(t, fenced)
	b.rankPID(4)
	j.open("end")
	a.succeed()
	b.succeed()
}

func TestTorchrunLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`trap 'echo "saved in round $MUSTER_ROUND"; exit 0' TERM
		echo "ready in round $MUSTER_ROUND"; gate never`, "--nnodes=1:2")
	a := j.torchrun("a", "last_call=0")
	a.rankPID(1)
	b := j.torchrun("b", "node_ttl=10m")
	worker, sidecar := b.rankPID(2), b.sidecarPID()
	b.Kill()
	requireDead(t, worker)
	requireDead(t, sidecar)
	a.waitLine(`round 2 ended: b \(rank 1\) left`)

	a.waitLine(`ready in round 3`)
	sidecar = a.sidecarPID()
	require.NoError(t, syscall.Kill(sidecar, syscall.SIGTERM)) // as a scheduler would, to every process
	a.Signal(syscall.SIGTERM)
	assert.Contains(t, a.wait().stdout, "saved in round 3")
	requireGone(t, sidecar)
	j.waitShown(`a \(rank 0\) left`)
}
