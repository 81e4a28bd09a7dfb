package clustertest

import (
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// timeout(1) and batch scripts deliver one request to stop twice.
func TestASecondSIGTERMDoesNotCutALeadershipTransferShort(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	c.Distance(100 * time.Millisecond) // so that the transfer is still under way at the second signal
	leader, err := c.Leader(testContext(t))
	require.NoError(t, err)

	leader.ExpectExit()
	leader.Process().Signal(syscall.SIGTERM)
	_, err = leader.Process().WaitLine(testContext(t), regexp.MustCompile(`stopping`))
	require.NoError(t, err)
	require.NoError(t, leader.Terminate(testContext(t)))
}
