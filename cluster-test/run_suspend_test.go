package clustertest

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/testkit/needs"
)

func TestSuspensionCountsTowardsNoTimeout(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	const limit = 8 * time.Second
	c := startCluster(t, 1)
	stepping := c.job(`touch "$MUSTER_PROGRESS_FILE"; echo ready; gate end`, "--rdzv-id=stepping", "--progress-timeout",
		limit.String())
	saving := c.job(countSignals, "--rdzv-id=saving", "--shutdown-grace", limit.String())
	a, b := stepping.node("a"), saving.node("b")
	a.waitLine(`ready`)
	b.waitLine(`ready`)
	b.Signal(syscall.SIGTERM)
	b.waitLine(`asked to stop`)
	outlastEchoes() // so that the touch has been noticed

	signalBoth := func(sig syscall.Signal) {
		a.Signal(sig)
		b.Signal(sig)
	}
	signalBoth(syscall.SIGSTOP)
	time.Sleep(limit)
	signalBoth(syscall.SIGCONT)
	outlastEchoes()
	stepping.open("end")
	saving.open("saved")
	a.succeed()
	assert.Contains(t, b.wait().stdout, "saved")
}
