package clustertest

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

// nameScript is a running testdata/areal_names.py.
type nameScript struct {
	*process
	input io.WriteCloser
}

func startNameScript(t *testing.T, python string, args ...string) nameScript {
	cmd := exec.Command(python, append([]string{"-B", "testdata/areal_names.py"}, args...)...)
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	return nameScript{start(t, withEnv(cmd, "PYTHONPATH="+moduleRoot+"/python/src")), input}
}

func (s nameScript) rounds() int { return strings.Count(s.Stdout(), "\n") }

func (s nameScript) awaitRound(n int) { s.waitLine(fmt.Sprintf(`^round %d$`, n)) }

// awaitProgress waits for a round that has not yet begun.
func (s nameScript) awaitProgress() { s.awaitRound(s.rounds() + 2) }

func (s nameScript) finish() {
	require.NoError(s.t, s.input.Close())
	s.succeed()
}

// killEachInTurn requires that the script makes progress while each member is down.
func (c *cluster) killEachInTurn(script nameScript) {
	for _, m := range c.Members {
		script.awaitProgress()
		m.Kill()
		script.awaitProgress()
		c.restart()
	}
}

// AReaL is in no registry, so this is run by hand: see docs/registry.md.
func TestAReaLsOwnEtcdRepository(t *testing.T) {
	t.Parallel()
	source := os.Getenv("AREAL_PATH")
	if source == "" {
		t.Skip("needs AREAL_PATH, a checkout of AReaL")
	}
	python := needs.Program(t, "/usr/bin/python3") // Debian's, with python3-etcd3
	c := startCluster(t, 3)
	t.Run("on a member", func(t *testing.T) {
		startNameScript(t, python, "steady", c.Members[0].Endpoint, source).finish()
	})
	t.Run("through the proxy while members die", func(t *testing.T) {
		c := &cluster{c.Cluster, t}
		addr, _ := c.startProxy("--listen")
		script := startNameScript(t, python, "steady", addr, source)
		c.killEachInTurn(script)
		script.finish()
		t.Logf("%d rounds", script.rounds())
	})
}

func TestAReaLRepositoryKeepsCallsWatchesAndLeasesWhileMembersFail(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	c := startCluster(t, 3)
	script := startNameScript(t, needs.Program(t, "python3"), "steady", strings.Join(c.Endpoints(), ","))
	script.awaitProgress()
	store := c.client()
	leased := awaitKey(t, store, someTrial+"/leased")
	c.killEachInTurn(script)
	for _, m := range c.Members {
		m.Pause()
		script.awaitProgress()
		m.Resume()
		c.waitHealthy()
	}
	assert.Equal(t, leased, awaitKey(t, store, someTrial+"/leased"), "it was never written again")
	script.finish()
}

func TestAReaLRepositoryHasOneWinnerIn200RacesWhileLeadersDie(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	const batches, races = 4, 50
	c := startCluster(t, 3)
	script := startNameScript(t, needs.Program(t, "python3"), "race", strings.Join(c.Endpoints(), ","))
	for batch := range batches {
		leader := c.leader()
		_, err := fmt.Fprintln(script.input, races)
		require.NoError(t, err)
		script.awaitRound(batch*races + 1)
		leader.Kill()
		script.awaitRound((batch + 1) * races)
		c.restart()
	}
	script.finish()
	assert.Equal(t, 200, script.rounds())
}
