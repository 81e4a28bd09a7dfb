package clustertest

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/testkit/needs"
)

func TestPythonEtcd3CountsThroughAProxyWhileLeadersDie(t *testing.T) {
	t.Parallel()
	python := needs.SystemPython(t, "etcd3")
	c := startCluster(t, 3)
	addr, _ := c.startProxy("--listen")
	client, finish := scriptedCounter(t, "count", exec.Command(python, "testdata/etcd3_count.py", addr))
	c.countWhileLeadersDie(client, 120, 6)
	assert.Contains(t, finish(), "reached 120")
}
