package clustertest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/chaos/workload"
	"github.com/muster/muster/internal/tools/testbed"
)

// upgradeSnapshotCount is also the most entries that a member keeps behind its snapshot.
const upgradeSnapshotCount = 100

// upgrade is the operator of a site.
type upgrade struct {
	site
	root    *client.Client
	load    *workload.Run
	workers *workers
}

func TestRollingUpgradeFromTheRelease(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	released := theRelease(t)
	oldBuild, newBuild := released.muster, binary(t)
	s := site{startConfigured(t, testbed.Config{Binary: oldBuild, Size: 3, Flags: []string{
		fmt.Sprint("--snapshot-count=", upgradeSnapshotCount), "--corrupt-check-time=200ms",
	}}), released}
	m1, m2, m3 := s.Members[0], s.Members[1], s.Members[2]

	s.addUsers()
	u := &upgrade{site: s, root: s.login("root", rootPassword), workers: s.startClients("throughout")}
	s.startTraining(u.workers)
	s.addKeys()
	// Some hosts are upgraded before the members. The load, below, does the same for the Go client.
	site{s.cluster, programs{muster: newBuild, python: filepath.Join(moduleRoot, "python", "src")}}.requireProgramsWork("early")
	agent := s.startAgent("n1")
	s.submit("running", fmt.Sprintf(`echo "attempt $MUSTER_ATTEMPT"; until [ -e %q ]; do sleep 0.2; done`, u.workers.stopFile))
	eventually(t, "the job runs", func() bool { return run(t, s.command("ana", "job", "logs", "running")).stdout != "" })
	s.do("root", "node", "drain", "n1")
	for _, name := range queuedJobs {
		s.submit(name, "echo the code of "+name)
	}
	u.workers.awaitSteps()
	ofRelease := u.saveBackup(m1)

	judge := u.startLoad()
	u.restart(m1, newBuild, m2) // an old leader sends its snapshot to a new member
	u.checkStates(m1, 1)
	u.checkStates(m2, 1)
	atVersion1 := u.saveBackup(m1)

	u.restart(m2, newBuild, m1)
	u.restart(m3, oldBuild, m1) // a new leader sends its snapshot to an old member
	u.checkStates(m2, 1)

	u.restart(m2, oldBuild, m3) // the rollback
	u.checkStates(m2, 1)
	u.restart(m2, newBuild, m1)
	u.checkStates(m3, 1)

	u.restart(m3, newBuild, m2)
	eventually(t, "the cluster version is 2", func() bool { return u.statusAt(m3).ClusterVersion == 2 })
	u.checkStates(m3, 2)
	judge()

	atVersion2 := u.saveBackup(m1)
	s.requireContents()
	torchrun := s.startTorchrun()
	u.workers.finish()
	s.requireJobPrints("running", "attempt 1\n")
	s.do("root", "node", "resume", "n1")
	for _, name := range queuedJobs {
		s.requireJobPrints(name, "the code of "+name+"\n")
	}
	agent.Signal(syscall.SIGTERM)
	agent.succeed()
	s.requireProgramsWork("later")
	s.requireTwoRanks(torchrun)

	for _, m := range s.Members {
		assert.NotContains(t, m.Log(), "CORRUPT", m)
		require.NoError(t, m.Terminate(testContext(t)))
	}
	for _, m := range s.Members {
		m.Binary = oldBuild
		refused := run(t, m.Command())
		assert.NotZero(t, refused.status)
		assert.Regexp(t, `upgrade muster|run a newer one`, refused.stderr)
	}
	assert.Contains(t, run(t, s.command("root", "snapshot", "status", atVersion2)).stderr, "run a newer one")

	u.requireRestores(newBuild, ofRelease, false)
	u.requireRestores(oldBuild, atVersion1, false) // the way back from a failed upgrade
	u.requireRestores(newBuild, atVersion1, true)
	u.requireRestores(newBuild, atVersion2, true)
}

// startLoad runs every workload through this checkout's Go client. judge ends them, and checks their history.
func (u *upgrade) startLoad() (judge func()) {
	t, calls := u.t, new(atomic.Int64)
	var clients []driver.Client
	for range 3 {
		store := unfailing{u.login("root", rootPassword), t, calls}
		clients = append(clients, driver.Client{Protocol: driver.Native, Route: "to any member", Store: store})
	}
	var err error
	u.load, err = workload.Start(t.Context(), workload.Config{Clients: clients, Seed: 1})
	require.NoError(t, err)
	return func() {
		eventually(t, "there is enough to judge", u.load.HasEnough)
		history, err := u.load.Finish(testContext(t))
		require.NoError(t, err)
		for _, finding := range u.load.Judge(history, testTimeout) {
			assert.Equal(t, check.Pass, check.Worst([]check.Finding{finding}), finding)
		}
		t.Logf("%d calls", calls.Load())
	}
}

func (u *upgrade) lead(m *testbed.Member) {
	u.t.Helper()
	_, err := u.root.MoveLeader(testContext(u.t), m.ID())
	require.NoError(u.t, err)
}

// lastLogged returns the index in the member's latest log line about an event, or 0.
func lastLogged(m *testbed.Member, event string) int {
	found := allMatches(event+`: index=(\d+)`, m.Log())
	index, _ := strconv.Atoi(slices.Concat([]string{"0"}, found)[len(found)])
	return index
}

// restart stops a member while it leads, and starts it with the given program on the same directory. It
// stays away until the others have dropped the log that it needs, so that leader must send it a snapshot.
func (u *upgrade) restart(m *testbed.Member, program string, leader *testbed.Member) {
	t := u.t
	t.Helper()
	t.Logf("%v: %s restarts as %s, under %s", u.load.Now().Round(time.Second), m, program, leader)
	saved := lastLogged(m, "snapshot saved")
	eventually(t, "the member saves a snapshot for its next build to open", func() bool { return lastLogged(m, "snapshot saved") > saved })
	u.lead(m)
	require.NoError(t, m.Terminate(testContext(t)))
	u.lead(leader)
	status, err := u.login("root", rootPassword, leader.Endpoint).Status(testContext(t))
	require.NoError(t, err)
	stoppedAt := int(status.GetCommitIndex())
	for _, other := range u.Others(m) {
		eventually(t, "the log moves on", func() bool { return lastLogged(other, "snapshot saved") > stoppedAt+2*upgradeSnapshotCount })
	}
	require.EqualValues(t, 1, u.statusAt(leader).ClusterVersion, "while %s is away", m)
	u.workers.awaitSteps()

	m.Binary = program
	require.NoError(t, m.Restart())
	eventually(t, "the member is sent a snapshot", func() bool {
		require.NoError(t, u.Crashes())
		return lastLogged(m, "snapshot loaded") > stoppedAt
	})
	// As in the manual: a member answers a read only when it has caught up.
	_, err = u.login("root", rootPassword, m.Endpoint).NumKeys(testContext(t))
	require.NoError(t, err)
	require.NoError(t, u.load.AwaitService(testContext(t)))
}

// checkStates transfers leadership to a follower, waits until it has found all members' state hashes equal, and checks
// each member's status. A state check ends with its term, so this one began after the latest restart.
func (u *upgrade) checkStates(leader *testbed.Member, version int) {
	t := u.t
	t.Helper()
	checks := func(result string) int {
		count, err := strconv.Atoi(allMatches(`muster_state_checks_total\{result="`+result+`"\} (\d+)`, scrape(t, leader.ListenAddr))[0])
		require.NoError(t, err)
		return count
	}
	before := checks("equal")
	eventually(t, "the states are compared under "+leader.Name, func() bool {
		u.lead(leader)
		require.Zero(t, checks("different"))
		return checks("equal") > before
	})
	u.workers.awaitSteps()
	for _, m := range u.Members {
		require.Equal(t, shownStatus{ClusterVersion: version, Alarms: []any{}}, u.statusAt(m), m)
	}
}

type shownStatus struct {
	ClusterVersion int   `json:"cluster_version"`
	Alarms         []any `json:"alarms"`
}

// statusAt runs this checkout's "muster status" against one member.
func (u *upgrade) statusAt(m *testbed.Member) (shown shownStatus) {
	u.t.Helper()
	// Its exit status says whether the member could serve at that instant, which is not the question here.
	ended := run(u.t, u.as("root", muster(u.t, "status", "--json", "--timeout", testTimeout.String(), "--endpoints", m.Endpoint)))
	require.NoError(u.t, json.Unmarshal([]byte(ended.stdout), &shown), ended.stderr)
	return shown
}

// saveBackup runs the release's "muster snapshot save" against one member.
func (u *upgrade) saveBackup(m *testbed.Member) (file string) {
	u.t.Helper()
	file = filepath.Join(u.t.TempDir(), "backup")
	u.do("root", "snapshot", "save", file, "--fixed-endpoints", "--endpoints", m.Endpoint)
	return file
}

// requireRestores has a program restore a backup and serve it, as a cluster of one.
func (u *upgrade) requireRestores(program, backup string, withCode bool) {
	t, addr := u.t, freeAddr(u.t)
	t.Helper()
	peerURL := "http://" + freeAddr(t)
	flags := []string{"--data-dir", filepath.Join(t.TempDir(), "data"), "--initial-cluster", "default=" + peerURL}
	start(t, exec.Command(program, append([]string{"snapshot", "restore", backup}, flags...)...)).succeed()
	member := start(t, exec.Command(program, append([]string{"serve", "--listen-client-urls", "http://" + addr, "--listen-peer-urls", peerURL}, flags...)...))
	defer member.Kill()
	u.requireContents(addr)
	if withCode {
		for _, job := range queuedJobs {
			require.NoError(t, u.login("ana", userPassword, addr).GetCode(testContext(t), job, new(bytes.Buffer)))
		}
	}
}
