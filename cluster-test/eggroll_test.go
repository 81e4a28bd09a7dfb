package clustertest

import (
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/muster/muster/internal/testkit/eggrollclient"
)

func TestEggrollRequestsCountExactlyWhileLeadersDie(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	addr, _ := c.startProxy("--listen")
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDisableRetry())
	require.NoError(t, err)
	defer conn.Close()
	store, ctx := eggrollclient.Store{Conn: conn, Prefix: "job"}, testContext(t)

	var parked, adding errgroup.Group
	var last []byte
	parked.Go(func() (err error) {
		last, err = store.Get(ctx, "last", 24*time.Hour)
		return err
	})
	var count int64
	c.countWhileLeadersDie(counter{
		key: "job/count",
		countTo: func(n int) {
			adding.Go(func() error {
				for count < int64(n) {
					count++
					if sum, err := store.Add(ctx, "count", 1); err != nil {
						return err
					} else if sum != count {
						return fmt.Errorf("add number %d returned %d", count, sum)
					}
				}
				return nil
			})
		},
		await: func(int) { require.NoError(t, adding.Wait()) },
	}, 200, 4)

	require.NoError(t, store.Set(ctx, "last", []byte("done")))
	require.NoError(t, parked.Wait())
	assert.Equal(t, "done", string(last))
	stored, err := store.Get(ctx, "count", 0)
	require.NoError(t, err)
	assert.Equal(t, []byte{0, 0, 0, 0, 0, 0, 0, 200}, stored)
	existed, err := store.Destroy(ctx)
	require.NoError(t, err)
	assert.True(t, existed)
}

// No registry has Eggroll, so even CI skips the tests that call this.
func eggrollPython(t *testing.T) string {
	python := os.Getenv("EGGROLL_PYTHON")
	if python == "" {
		t.Skip("needs Eggroll: set EGGROLL_PYTHON to a Python 3.10 that can import eggroll and torch")
	}
	return python
}

func TestEggrollClientCountsExactlyWhileLeadersDie(t *testing.T) {
	t.Parallel()
	python := eggrollPython(t)
	c := startCluster(t, 3)
	addr, _ := c.startProxy("--listen")
	client, finish := scriptedCounter(t, "job/count", exec.Command(python, "testdata/eggroll_count.py", addr))
	c.countWhileLeadersDie(client, 1000, 10)
	assert.Contains(t, finish(), "adds: 1000\n")
}
