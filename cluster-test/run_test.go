package clustertest

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed/torchclient"
)

const printStore = `echo "store $MASTER_ADDR $MASTER_PORT $MUSTER_ROUND"; `

// dialStore connects to the store of a node whose script has printStore.
func (p *process) dialStore(round int) *torchclient.Client {
	p.t.Helper()
	at := p.waitLine(`store (\S+) (\d+) ` + strconv.Itoa(round) + `$`)
	store, err := torchclient.Dial(testContext(p.t), net.JoinHostPort(at[1], at[2]))
	require.NoError(p.t, err)
	p.t.Cleanup(func() { _ = store.Close() })
	return store
}

func requireSum(t *testing.T, store *torchclient.Client, want int64) {
	t.Helper()
	sum, err := store.Add("counter", 1)
	require.NoError(t, err)
	require.Equal(t, want, sum)
}

func TestRunNeedsNoClusterForOneNode(t *testing.T) {
	t.Parallel()
	logs, scratch := t.TempDir(), t.TempDir()
	cmd := muster(t, "run", "--nproc_per_node=2", "--rdzv-id", "../x", "--log-dir", logs, "sh", "-c",
		`echo out $RANK; echo err >&2`)
	ended := run(t, withEnv(cmd, "TMPDIR="+scratch))
	require.Zero(t, ended.status)
	assert.ElementsMatch(t, []string{"[rank 0] out 0", "[rank 1] out 1"},
		strings.Split(strings.TrimSpace(ended.stdout), "\n"))
	assert.Contains(t, ended.stderr, "[rank 1] err\n")
	log, err := os.ReadFile(filepath.Join(logs, "..%2Fx.round1.rank1.log"))
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{"out", "1", "err"}, strings.Fields(string(log)))
	left, err := os.ReadDir(scratch)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestRunGivesRanksTorchrunsEnvironment(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`[ $RANK != 2 ] || env`, "--nnodes", "2", "--max-restarts", "5")
	a := j.node("a", "--node-rank", "1", "--nproc-per-node", "2")
	z := j.node("z", "--node-rank", "0")
	port := z.waitLine(`the store is at 127.0.0.1:(\d+)`)[1]
	assert.Subset(t, allMatches(`\[rank 2\] (.*)`, a.succeed()), []string{
		"RANK=2", "WORLD_SIZE=3", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=2", "GROUP_RANK=1", "GROUP_WORLD_SIZE=2",
		"ROLE_NAME=default", "ROLE_RANK=2", "ROLE_WORLD_SIZE=3", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + port,
		"TORCHELASTIC_RUN_ID=job", "TORCHELASTIC_RESTART_COUNT=0", "TORCHELASTIC_MAX_RESTARTS=5",
		"TORCHELASTIC_USE_AGENT_STORE=True",
	})
	z.succeed()
}

func TestRunLeavesTheUsersSettingsAlone(t *testing.T) {
	t.Parallel()
	show := func(settings ...string) string {
		cmd := muster(t, "run", "--nproc-per-node", "2", "sh", "-c",
			`[ $RANK = 1 ] || echo $OMP_NUM_THREADS $GLOO_SOCKET_IFNAME`)
		cmd.Env = append([]string{"PATH=" + os.Getenv("PATH")}, settings...)
		return start(t, cmd).succeed()
	}
	assert.Regexp(t, `^\[rank 0\] 1 lo0?\n$`, show())
	assert.Equal(t, "[rank 0] 4 ib0\n", show("OMP_NUM_THREADS=4", "GLOO_SOCKET_IFNAME=ib0", "RANK=9"))
}

func TestRunServesTheStoreUntilEveryNodeHasFinished(t *testing.T) {
	t.Parallel()
	for _, address := range []string{"127.0.0.1", "::1"} {
		t.Run(address, func(t *testing.T) {
			probe, err := net.Listen("tcp", net.JoinHostPort(address, "0"))
			if err != nil {
				t.Skipf("this machine has no %s", address)
			}
			require.NoError(t, probe.Close())

			j := startCluster(t, 1).job(printStore+`[ $RANK = 0 ] || gate end`, "--nnodes", "2", "--advertise-addr", address)
			a, b := j.node("a"), j.node("b")
			requireGone(t, a.rankPID(1))
			b.waitLine(`store ` + address)
			requireSum(t, b.dialStore(1), 1)
			assert.False(t, a.Exited())
			j.open("end")
			a.succeed()
			b.succeed()
		})
	}
}

func TestRunKeepsJobsAndRoundsApart(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	j := c.job(printStore+`gate end$MUSTER_ROUND; [ $MUSTER_ROUND = 2 ]`, "--max-restarts", "1")
	other := c.job(printStore+`gate end`, "--rdzv-id", "job/round-1")
	a, b := j.node("a"), other.node("a")
	stale, neighbour := a.dialStore(1), b.dialStore(1)
	requireSum(t, stale, 1)
	requireSum(t, neighbour, 1)

	j.open("end1")
	requireSum(t, a.dialStore(2), 1)
	_, err := stale.Add("counter", 1)
	require.Error(t, err)
	requireSum(t, neighbour, 2)
	j.open("end2")
	other.open("end")
	a.succeed()
	b.succeed()

	assert.Equal(t, "0\n", start(t, c.muster("count")).succeed())
	assert.Contains(t, j.node("again").succeed(), "in round 1", "the id serves again")
}

func TestRunReportsTheFirstFailureOnEveryNode(t *testing.T) {
	t.Parallel()
	j := startCluster(t,
		1).job(`[ $RANK = 3 ] || exec sleep 600; gate fail; printf 'loading\nout of memory\033[2J\377\n'; exit 9`,
		"--nnodes", "2", "--nproc-per-node", "2")
	a, b := j.node("a"), j.node("b")
	bystander := a.rankPID(1)
	j.open("fail")
	for _, ended := range []outcome{a.wait(), b.wait()} {
		assert.Equal(t, 1, ended.status)
		assert.Contains(t, ended.stderr, `run "job" failed: rank 3 on b exited with status 9`)
		assert.Contains(t, ended.stderr, "  | loading\n  | out of memory\\x1b[2J")
	}
	requireGone(t, bystander)
}

func TestRunPassesSignalsOn(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(printStore+`trap 'echo poked' USR1
		trap 'echo saving; gate saved; exit' TERM; echo ready; gate never`, "--nnodes", "2")
	a, b := j.node("a"), j.node("b")
	a.waitLine(`ready`)
	b.waitLine(`ready`)
	a.Signal(syscall.SIGUSR1)
	a.waitLine(`poked`)
	a.Signal(syscall.SIGTERM)
	a.waitLine(`saving`)
	requireSum(t, a.dialStore(1), 1)
	j.open("saved")

	assert.Equal(t, 128+int(syscall.SIGTERM), a.wait().status)
	assert.Equal(t, 1, b.wait().status)
	assert.Contains(t, b.Stderr(), "a (rank 0) left")
}

func TestRunBlamesAStoppedNodeAndNotThePeerThatMissedIt(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`if [ $NODE = b ]; then gate stopping; exit 1; fi
		trap 'touch "$DIR/stopping"; gate saved; exit' TERM; echo ready; gate never`, "--nnodes", "2")
	a, b := j.node("a"), j.node("b")
	a.waitLine(`ready`)
	a.Signal(syscall.SIGTERM)
	assert.Contains(t, b.wait().stderr, `run "job" failed: a (rank 0) left`)
	j.open("saved")
	assert.Equal(t, 128+int(syscall.SIGTERM), a.wait().status)
}

func TestRunOutlastsTheReaderOfItsOutput(t *testing.T) {
	t.Parallel()
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer writer.Close()
	require.NoError(t, reader.Close())
	cmd := withEnv(exec.CommandContext(testContext(t), binary(t), "run", "echo", "unread"), "TMPDIR="+t.TempDir())
	cmd.Stdout, cmd.Stderr = writer, writer
	assert.NoError(t, cmd.Run())
}

func TestRunLeavesNoProcessBehind(t *testing.T) {
	t.Parallel()
	const stubborn = `trap '' TERM INT; sh -c 'sleep 600 & echo grandchild $!'; sleep 600`
	for name, stop := range map[string]struct {
		grace   string
		signals []syscall.Signal
	}{
		"after the grace":   {"100ms", []syscall.Signal{syscall.SIGTERM}},
		"when it is killed": {"1h", []syscall.Signal{syscall.SIGKILL}},
	} {
		t.Run(name, func(t *testing.T) {
			launcher := start(t,
				withEnv(muster(t, "run", "--shutdown-grace", stop.grace, "sh", "-c", stubborn), "TMPDIR="+t.TempDir()))
			grandchild, err := strconv.Atoi(launcher.waitLine(`grandchild (\d+)`)[1])
			require.NoError(t, err)
			for _, sig := range stop.signals {
				launcher.Signal(sig)
			}
			assert.Greater(t, launcher.wait().status, 128)
			requireGone(t, grandchild)
		})
	}
}

func TestRunOutlastsTheCluster(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	c := startCluster(t, 3)
	j := c.job(`gate end; [ $NODE = good ]`, "--cluster-timeout", "5s", "--node-ttl", "2s")
	good, bad := j.node("good", "--rdzv-id", "good"), j.node("bad")
	good.rankPID(1)
	bad.rankPID(1)

	// A node that has finished must not claim success once it knows of a restart.
	restarting := c.job(`[ $NODE = done ] || { gate fail; exit 1; }`, "--rdzv-id", "restarting", "--nnodes", "2",
		"--max-restarts", "1", "--join-timeout", "10s")
	done, failing := restarting.node("done"), restarting.node("failing", "--health-check",
		"test ! -e "+filepath.Join(restarting.dir, "fail"))
	requireGone(t, done.rankPID(1))
	restarting.open("fail")
	failing.waitLine(`this node sits out`)
	done.waitLine(`round 1 ended`)

	c.Members[0].Kill()
	c.Members[1].Kill()
	good.waitLine(`the cluster is out of reach`)
	j.open("end")
	good.succeed()
	assert.Contains(t, good.Stderr(), "going by what this node alone has seen")
	assert.Equal(t, 1, bad.wait().status)
	assert.Contains(t, bad.Stderr(), "rank 0 on bad exited with status 1")
	assert.Equal(t, 3, done.wait().status)
}

func TestRunLeavesRanksRunningWhenEveryLeaseExpires(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`gate end`, "--node-ttl", "2s", "--join-timeout", "10s")
	a := j.node("a")
	a.rankPID(1)
	j.Members[0].Clients().BlackHole()
	j.awaitRunState("ABANDONED")
	j.Heal()
	a.waitLine(`the ranks are left running`)
	j.open("end")
	a.succeed()
}

func TestRunRefusesBadInput(t *testing.T) {
	t.Parallel()
	for args, want := range map[string]string{
		"--nnodes 3:2 --rdzv-id x true":                   "MIN at most MAX",
		"--nnodes two --rdzv-id x true":                   `--nnodes "two"`,
		"--nnodes 2 true":                                 "--rdzv-id is needed",
		"--nproc-per-node 0 true":                         "--nproc-per-node is 0",
		"--store remote true":                             "neither rank0 nor local",
		"--advertise-addr gpu1 true":                      "not the IP address",
		"--nnodes 5:7 --node-multiple 4 --rdzv-id x true": "no multiple of 4",
		"--nnodes 1":                                      "no command to run",
		"no-such-program":                                 "no-such-program",
		"train.py":                                        "python train.py",
		"--log-dir /dev/null/logs true":                   "log directory",
	} {
		ended := run(t,
			withEnv(muster(t, append([]string{"run"}, strings.Fields(args)...)...), "MUSTER_ENDPOINTS="+freeAddr(t)))
		assert.Equal(t, 2, ended.status, args)
		assert.Contains(t, ended.stderr, want)
	}

	nobody := freeAddr(t)
	ended := run(t, muster(t, "run", "--endpoints", nobody, "--cluster-timeout", "1s", "true"))
	assert.Equal(t, 3, ended.status)
	assert.Contains(t, ended.stderr, nobody)
}

func TestRunNamesBothSidesOfADisagreement(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`true`, "--nnodes", "2")
	a := j.node("a", "--node-rank", "0")
	a.waitLine(`waiting for the round to form`)
	for flag, want := range map[string]string{
		"--nnodes=2:3":  `b at 127.0.0.1 has --nnodes 2:3, but a at 127.0.0.1 started run "job" with --nnodes 2:2`,
		"--node-rank=0": `b at 127.0.0.1 claims node rank 0 of run "job", which a at 127.0.0.1 holds`,
		"--store=local": `b at 127.0.0.1 has --store local, but a at 127.0.0.1 started run "job" with --store rank0`,
	} {
		ended := j.node("b", flag).wait()
		assert.Equal(t, 2, ended.status)
		assert.Contains(t, ended.stderr, want)
	}
	j.node("b").succeed()
	a.succeed()
}
