package client

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/bubble"
)

const scriptedTTL = 30 * time.Second

// scriptedKeeper returns a Keeper each of whose renewals lasts until the test answers it.
func scriptedKeeper(t *testing.T) (k *Keeper, answer func(error)) {
	answers := make(chan error)
	k = startKeeper(t.Context(), grant{}, func(ctx context.Context) (time.Duration, error) {
		select {
		case err := <-answers:
			return scriptedTTL, err
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	})
	t.Cleanup(k.Stop)
	return k, func(err error) {
		answers <- err
		synctest.Wait()
	}
}

func TestKeeperIsUncertainOneTTLAfterSendingItsLastConfirmedRenewal(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		k, answer := scriptedKeeper(t)
		start := time.Now()
		time.Sleep(100 * time.Millisecond)
		answer(nil)
		require.False(t, k.Uncertain())

		<-k.Changed()
		assert.Equal(t, scriptedTTL, time.Since(start))
		assert.True(t, k.Uncertain())

		time.Sleep(scriptedTTL)
		answer(nil)
		assert.True(t, k.Uncertain(), "that renewal was sent more than a TTL ago")
		assert.Empty(t, k.Changed())
		answer(ErrNoQuorum)
		answer(nil)
		assert.False(t, k.Uncertain())
		assert.Len(t, k.Changed(), 1)
	})
}

func TestKeeperRenewsThreeTimesPerTTLAndIsLostOnlyWhenTold(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		k, answer := scriptedKeeper(t)
		start := time.Now()
		for range 4 {
			answer(nil)
		}
		assert.Equal(t, scriptedTTL, time.Since(start))
		assert.Empty(t, k.Changed())

		select {
		case <-k.Lost():
			t.Fatal("silence was taken for loss")
		case <-time.After(10 * scriptedTTL):
		}
		<-k.Changed()
		answer(ErrLeaseNotFound)
		<-k.Lost()
		<-k.Changed()
		assert.False(t, k.Uncertain())
	})
}

func TestKeeperThatIsNeverAnsweredBecomesUncertain(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		k, answer := scriptedKeeper(t)
		answer(ErrClosed)
		<-k.stopped
		<-k.Changed()
		assert.True(t, k.Uncertain())
	})
}

func TestKeeperOfAFreshGrantWaitsForTheFirstRenewal(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		sent, renewing := time.Now(), make(chan struct{})
		time.Sleep(time.Second)
		k := startKeeper(t.Context(), grant{1, sent, scriptedTTL}, func(ctx context.Context) (time.Duration, error) {
			close(renewing)
			<-ctx.Done()
			return 0, ctx.Err()
		})
		defer k.Stop()
		<-renewing
		assert.Equal(t, scriptedTTL/renewalsPerTTL, time.Since(sent))
		assert.False(t, k.Uncertain())
		<-k.Changed()
		assert.Equal(t, scriptedTTL, time.Since(sent))
	})
}

func TestKeeperRetriesARefusalThatAnAdministratorCanFix(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		k, answer := scriptedKeeper(t)
		for _, err := range []error{ErrPermissionDenied, ErrUnauthenticated, nil} {
			answer(err)
			require.NoError(t, k.Err())
		}
		assert.False(t, k.Uncertain())
	})
}
