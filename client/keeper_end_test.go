package client_test

import (
	"context"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

func awaitLoss(ctx context.Context, t *testing.T, keeper *client.Keeper) error {
	t.Helper()
	defer keeper.Stop()
	select {
	case <-keeper.Lost():
	case <-ctx.Done():
		require.FailNow(t, "the keeper has not ended")
	}
	return keeper.Err()
}

func TestKeeperEndsWithTheCauseWhenNoRenewalCanPass(t *testing.T) {
	t.Parallel()
	cluster, ctx := membertest.Start(t, 1), membertest.Context(t)
	root := membertest.Connect(t, client.Config{Endpoints: cluster.Endpoints(), User: "root", Password: "secret"})
	lease, err := root.Grant(ctx, time.Hour)
	require.NoError(t, err)
	_, err = root.Grant(ctx, time.Hour) // a keeper of the latest grant would not renew at once
	require.NoError(t, err)

	fenced := root.WithFence(&pb.Token{Incarnation: 1, Serial: 1})
	assert.ErrorIs(t, awaitLoss(ctx, t, fenced.KeepAlive(ctx, lease)), client.ErrFenced)
	assert.ErrorIs(t, awaitLoss(ctx, t, root.WithToken("\xff").KeepAlive(ctx, lease)), client.ErrInvalid)
	assert.ErrorIs(t, awaitLoss(ctx, t, root.KeepAlive(ctx, lease^1<<40)), client.ErrLeaseNotFound)

	require.NoError(t, root.AddUser(ctx, "root", "secret"))
	require.NoError(t, root.GrantRole(ctx, "root", "root"))
	require.NoError(t, root.EnableAuth(ctx))
	assert.ErrorIs(t, awaitLoss(ctx, t, root.WithToken("ended").KeepAlive(ctx, lease)), client.ErrUnauthenticated)
}

// It is not parallel, since it looks at all goroutines.
func TestRegistrationStopsRestoringItsKeysOnceItsTokenHasEnded(t *testing.T) {
	cluster, ctx := membertest.Start(t, 1), membertest.Context(t)
	root := membertest.Connect(t, client.Config{Endpoints: cluster.Endpoints(), User: "root", Password: "secret"})
	for _, user := range []string{"root", "worker"} {
		require.NoError(t, root.AddUser(ctx, user, "secret"))
		require.NoError(t, root.GrantRole(ctx, user, "root"))
	}
	require.NoError(t, root.EnableAuth(ctx))
	token, err := root.Login(ctx, "worker", "secret")
	require.NoError(t, err)
	guarded := func() bool {
		var stacks strings.Builder
		_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1)
		return strings.Contains(stacks.String(), "(*Registration).guard")
	}
	registration := root.WithToken(token).NewRegistration(time.Minute)
	require.NoError(t, registration.Set(ctx, "key", nil))
	require.Eventually(t, guarded, membertest.Timeout, membertest.Poll)

	require.NoError(t, root.DeleteUser(ctx, "worker"))
	require.Eventually(t, func() bool { return !guarded() }, membertest.Timeout, membertest.Poll)
	assert.ErrorIs(t, registration.Set(ctx, "key", nil), client.ErrUnauthenticated)
	assert.ErrorIs(t, registration.Close(ctx), client.ErrUnauthenticated)
}
