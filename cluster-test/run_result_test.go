package clustertest

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

const unconfirmed = "this node's ranks succeeded, but the other nodes' are not known to have"

func TestNodeWhosePeerWasKilledDoesNotSucceed(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`[ $NODE = a ] || gate never`, "--nnodes=2", "--join-timeout=8s")
	b, a := j.node("b", "--node-ttl=2s"), j.node("a")
	b.rankPID(1)
	b.Kill()
	ended := a.wait()
	assert.Equal(t, 1, ended.status)
	assert.Contains(t, ended.stderr, unconfirmed)
	assert.Contains(t, ended.stderr, "nothing more was heard from b")
}

func TestNodeThatCannotHearOfItsPeersDoesNotSucceed(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`[ $NODE = a ] || gate never; gate end`, "--nnodes=2")
	a, b := j.node("a", "--cluster-timeout=5s"), j.node("b")
	a.rankPID(1)
	b.rankPID(1)
	j.Members[0].Kill()
	j.open("end")
	ended := a.wait()
	assert.Equal(t, 3, ended.status)
	assert.Contains(t, ended.stderr, unconfirmed)
}
