package clustertest

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSIGTERMHandsOverWithNoFailedCall(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	w := c.startWriters(c.client(), c.client(), c.client())
	handedOver := 0
	for range c.Members {
		c.waitWrites(w, 20)
		old := c.leader()
		logged := len(old.Log())
		require.NoError(t, old.Terminate(testContext(t)))
		if strings.Contains(old.Log()[logged:], "leader elected") {
			handedOver++
		}
		c.waitWrites(w, 20)
		c.restart()
	}
	// A leader waits only so long for its successor, which a starved machine can exceed.
	assert.GreaterOrEqual(t, handedOver, len(c.Members)-1, "leaders that saw their successor before they left")
	require.NoError(t, w.Finish(testContext(t)))
	c.requireWrites(c.client(), w, 0)
	c.waitConverged()
}

func TestClusterOutlivesItsLeadersHostBeingUnplugged(t *testing.T) {
	t.Parallel()
	c := startClusterOn(t, startHosts(t, "one", "two", "three"))
	w := c.startWriters(c.client(), c.client(), c.client())
	c.waitWrites(w, 20)
	old := c.leader()
	require.NoError(t, old.Host.Unplug())
	c.waitWrites(w, 20)
	require.NoError(t, old.Host.Plug())
	c.waitHealthy()
	require.NoError(t, w.Finish(testContext(t)))
	c.requireWrites(c.client(old), w, 0)
	c.waitConverged()
}
