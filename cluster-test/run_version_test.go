package clustertest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
)

// An upgraded leader refuses to keep a round's store while other members are of the release.
func TestRunWorksInAClusterThatIsPartlyUpgraded(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	c := startConfigured(t, testbed.Config{Binary: theRelease(t).muster, Size: 3})
	upgraded := c.Members[0]
	require.NoError(t, upgraded.Terminate(testContext(t)))
	upgraded.Binary = binary(t)
	require.NoError(t, upgraded.Restart())
	store := c.client()
	eventually(t, "the upgraded member leads", func() bool {
		_, err := store.MoveLeader(testContext(t), upgraded.ID())
		return err == nil
	})
	j := c.job(`true`, "--nnodes=2")
	node := func(name string) *process {
		return start(t, muster(t, j.args(name, []string{"--endpoints", upgraded.Endpoint})...))
	}
	a, b := node("a"), node("b")
	a.succeed()
	b.succeed()
}
