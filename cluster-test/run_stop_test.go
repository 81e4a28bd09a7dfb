package clustertest

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

// launcher starts a node of a job.
type launcher struct {
	start func(j *job, name string) *process
	// graceFlag sets the grace period, and second is its value for one second.
	graceFlag, second string
}

func underEachLauncher(t *testing.T, test func(t *testing.T, l launcher)) {
	t.Parallel()
	for name, l := range map[string]launcher{
		"muster run": {func(j *job, name string) *process { return j.node(name) }, "--shutdown-grace", "1s"},
		"torchrun":   {func(j *job, name string) *process { return j.torchrun(name) }, "--shutdown-timeout", "1"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, l)
		})
	}
}

// countSignals is a rank that says when it is asked to stop, and then saves until a gate opens.
const countSignals = `trap 'echo "asked to stop"' TERM INT; echo ready; gate saved; echo "saved"`

// outlastEchoes gives a launcher the time to do what it must not: to repeat a signal, or to kill.
func outlastEchoes() { time.Sleep(1500 * time.Millisecond) }

func TestRepeatedSignalLeavesRanksTheirGrace(t *testing.T) {
	underEachLauncher(t, func(t *testing.T, l launcher) {
		j := startCluster(t, 1).job(countSignals)
		a := l.start(j, "a")
		a.waitLine(`ready`)
		a.Signal(syscall.SIGTERM)
		time.Sleep(50 * time.Millisecond)
		a.Signal(syscall.SIGTERM)
		a.waitLine(`asked to stop`)
		outlastEchoes()
		a.Signal(syscall.SIGTERM)
		a.Signal(syscall.SIGHUP)
		outlastEchoes()
		j.open("saved")
		ended := a.wait()
		assert.NotZero(t, ended.status)
		assert.Contains(t, ended.stdout, "saved")
		assert.Equal(t, 1, strings.Count(ended.stdout, "asked to stop"))
		assert.NotContains(t, ended.stderr, "killed")
	})
}

func TestSecondCtrlCKillsTheRanks(t *testing.T) {
	underEachLauncher(t, func(t *testing.T, l launcher) {
		a := l.start(startCluster(t, 1).job(countSignals), "a")
		rank := a.rankPID(1)
		a.waitLine(`ready`)
		a.Signal(syscall.SIGINT)
		a.waitLine(`asked to stop`)
		outlastEchoes()
		a.Signal(syscall.SIGINT)
		assert.Contains(t, a.wait().stderr, "rank 0 was killed at the second Ctrl-C")
		requireGone(t, rank)
	})
}

// processTree returns a process and its descendants, parents first.
func processTree(t *testing.T, root int) []int {
	if runtime.GOOS != "linux" {
		t.Skip("this needs /proc")
	}
	tree := []int{root}
	for i := 0; i < len(tree); i++ {
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", tree[i])) // it may have exited
		for _, thread := range threads {
			children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/children", tree[i], thread.Name()))
			for child := range strings.FieldsSeq(string(children)) {
				pid, err := strconv.Atoi(child)
				require.NoError(t, err)
				tree = append(tree, pid)
			}
		}
	}
	return tree
}

func TestSignalToEveryProcessIsNotRepeated(t *testing.T) {
	underEachLauncher(t, func(t *testing.T, l launcher) {
		j := startCluster(t, 1).job(countSignals)
		a := l.start(j, "a")
		a.waitLine(`ready`)
		outlastEchoes() // a signal in a job's first moment may be repeated
		for _, pid := range processTree(t, a.PID()) {
			_ = syscall.Kill(pid, syscall.SIGTERM) // as Slurm does; it may have exited
		}
		a.waitLine(`asked to stop`)
		outlastEchoes()
		j.open("saved")
		ended := a.wait()
		assert.Contains(t, ended.stdout, "saved")
		assert.Equal(t, 1, strings.Count(ended.stdout, "asked to stop"))
	})
}

func TestSaveWithDataLoaderWorkersCompletes(t *testing.T) {
	needs.Integration(t)
	const train = `
import signal, time, torch
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
for step, batch in enumerate(torch.utils.data.DataLoader(range(100_000), num_workers=1)):
    if step == 0: print("ready")
    time.sleep(0.05)
    if stop: stop.append(1)
    if len(stop) > 20: break
print("saved")
`
	underEachLauncher(t, func(t *testing.T, l launcher) {
		command := needs.Torch(t) + ` "$DIR/train.py"`
		scripts := []string{"exec " + command, command + "; true"}
		if runtime.GOOS == "linux" {
			scripts[1] = command + ` | tee "$DIR/log"`
		}
		for _, script := range scripts {
			j := startCluster(t, 1).job(script)
			j.write("train.py", train)
			a := l.start(j, "a")
			a.waitLine(`ready`)
			a.Signal(syscall.SIGTERM)
			ended := a.wait()
			assert.Contains(t, ended.stdout, "saved", script)
			assert.NotContains(t, ended.stderr, "killed", script)
		}
	})
}

func TestKilledSaveIsReportedWithItsFlag(t *testing.T) {
	underEachLauncher(t, func(t *testing.T, l launcher) {
		j := startCluster(t,
			1).job(`[ $RANK = 1 ] || { gate fail; exit 1; }; trap '' TERM; echo "ready in round $MUSTER_ROUND"; gate never`,
			"--nproc-per-node=2", "--max-restarts=1", l.graceFlag+"="+l.second)
		report := "rank 1 was killed after a grace period of 1s, so a save may be incomplete; " +
			l.graceFlag + " allows more time"
		a := l.start(j, "a")
		a.waitLine(`ready in round 1`)
		a.Signal(syscall.SIGTERM)
		assert.Contains(t, a.wait().stderr, report)
		assert.NotContains(t, a.Stderr(), "never signalled")

		b := l.start(j, "b")
		b.waitLine(`ready in round 1`)
		j.open("fail")
		assert.Contains(t, b.wait().stderr, report)
	})
}

func TestChildOfAParentThatWaitsIsSignalledOnce(t *testing.T) {
	needs.Integration(t)
	if runtime.GOOS != "linux" {
		t.Skip("this needs /proc")
	}
	const parent = `
import signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: sys.argv[1] == "forwards" and child.terminate())
child = subprocess.Popen(["sh", "-c", """trap 'echo asked to stop' TERM; echo ready
    until [ -e "$0/saved" ]; do sleep 0.05; done""", sys.argv[2]])
child.wait()
`
	underEachLauncher(t, func(t *testing.T, l launcher) {
		for _, kind := range []string{"ignores", "forwards"} {
			j := startCluster(t, 1).job("exec " + needs.Torch(t) + ` "$DIR/parent.py" ` + kind + ` "$DIR"`)
			j.write("parent.py", parent)
			a := l.start(j, "a")
			a.waitLine(`ready`)
			a.Signal(syscall.SIGTERM)
			a.waitLine(`asked to stop`)
			outlastEchoes()
			j.open("saved")
			assert.Equal(t, 1, strings.Count(a.wait().stdout, "asked to stop"), kind)
		}
	})
}

func TestStopOfOneNodeLetsAllRanksSaveTogether(t *testing.T) {
	const script = `trap 'touch "$DIR/$NODE"; gate a; gate b; echo saved; exit' TERM; echo ready; gate never`
	underEachLauncher(t, func(t *testing.T, l launcher) {
		j := startCluster(t, 1).job(script, "--nnodes=2")
		a, b := l.start(j, "a"), l.start(j, "b")
		a.waitLine(`ready`)
		b.waitLine(`ready`)
		b.Signal(syscall.SIGTERM)
		for _, node := range []*process{a, b} {
			ended := node.wait()
			assert.NotZero(t, ended.status)
			assert.Contains(t, ended.stdout, "saved")
			assert.NotContains(t, ended.stderr, "killed")
		}
		assert.Contains(t, a.Stderr(), "b (rank 1) left")
	})
}

func TestPeersOfAStoppedNodeHaveAsLongToSaveAsItHas(t *testing.T) {
	needs.Integration(t)
	const script = `trap 'sleep 3; echo saving; gate saved; [ $NODE = a ] || exit' TERM; echo ready; gate never`
	underEachLauncher(t, func(t *testing.T, l launcher) {
		j := startCluster(t, 1).job(script, "--nnodes=2", l.graceFlag+"="+l.second)
		a := l.start(j, "a")
		j.flags = []string{"--nnodes=2"}
		b := l.start(j, "b")
		a.waitLine(`ready`)
		b.waitLine(`ready`)
		b.Signal(syscall.SIGTERM)
		a.waitLine(`saving`)
		j.open("saved")
		assert.Contains(t, a.wait().stderr, "rank 0 was killed after a grace period of 1s")
	})
}

func TestStopOfOneAgentLetsAllRanksSaveTogether(t *testing.T) {
	t.Parallel()
	f := startFleet(t)
	spec := f.scriptJob("saver", 2, gpusPerAgent,
		`[ $MUSTER_ATTEMPT = 1 ] || exec test -e "$DIR/saved0" -a -e "$DIR/saved1"
		trap 'touch "$DIR/$RANK"; gate 0; gate 1; touch "$DIR/saved$RANK"; exit' TERM; echo ready; gate never`)
	spec.Distribution = &pb.Distribution{Type: pb.Distribution_TYPE_PYTORCH, ProcessCountPerInstance: 1}
	job := f.awaitRunning(f.submit(spec), 1)
	f.awaitPrinted(job, 0, 0, `(ready)`)
	f.awaitPrinted(job, 1, 1, `(ready)`)
	f.agentOf(job, 1).Signal(syscall.SIGTERM)
	f.awaitEnd("saver", pb.JobState_JOB_STATE_SUCCEEDED)
}

func TestKillReportNamesWhatWasNeverSignalled(t *testing.T) {
	const parent = `
import signal, subprocess, time
signal.signal(signal.SIGTERM, lambda *_: None)
subprocess.Popen(["sh", "-c", "echo ready; exec sleep 600"])
time.sleep(600)
`
	underEachLauncher(t, func(t *testing.T, l launcher) {
		j := startCluster(t, 1).job("exec "+needs.Torch(t)+` "$DIR/parent.py"`, l.graceFlag+"="+l.second)
		j.write("parent.py", parent)
		a := l.start(j, "a")
		a.waitLine(`ready`)
		a.Signal(syscall.SIGTERM)
		assert.Regexp(t, `child processes \(\w+\) were never signalled by muster, since their parent was still running`,
			a.wait().stderr)
	})
}

func TestSchedulersGraceIsNotUndercut(t *testing.T) {
	needs.Integration(t)
	t.Parallel()
	c := startCluster(t, 1)
	var nodes []*process
	for _, setting := range []string{"SLURM_JOB_ID=77", "KUBERNETES_SERVICE_HOST=127.0.0.1"} {
		j := c.job(`trap 'sleep 35; echo saved; exit' TERM; echo ready; gate never`, "--rdzv-id", setting)
		node := start(t, withEnv(j.muster(j.args("a", nil)...), setting))
		node.waitLine(`ready`)
		node.Signal(syscall.SIGCONT) // which Slurm sends first
		node.Signal(syscall.SIGTERM)
		nodes = append(nodes, node)
	}
	for _, node := range nodes {
		ended := node.wait()
		assert.Contains(t, ended.stdout, "saved")
		assert.NotContains(t, ended.stderr, "killed")
		assert.Contains(t, ended.stderr, "still waiting for rank 0 to exit")
	}
}

func TestLongerGraceUnderASchedulerIsAnnounced(t *testing.T) {
	t.Parallel()
	for flag, command := range map[string]func(j *job) *exec.Cmd{
		"--shutdown-grace":   func(j *job) *exec.Cmd { return j.muster(j.args("a", nil)...) },
		"--shutdown-timeout": func(j *job) *exec.Cmd { return j.torchrunCommand(j.Endpoints(), "a") },
	} {
		t.Run(flag, func(t *testing.T) {
			j := startCluster(t, 1).job(countSignals)
			a := start(t, withEnv(command(j), "SLURM_JOB_ID=77"))
			a.waitLine(`ready`)
			a.Signal(syscall.SIGTERM)
			a.waitLine(`waiting for rank 0 to exit; .* no time limit unless ` + flag + ` is given`)
			j.open("saved")
			assert.Contains(t, a.wait().stdout, "saved")
		})
	}
}
