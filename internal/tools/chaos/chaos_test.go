package chaos

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/tools/chaos/check"
)

func TestAnInterruptDoesNotWaitForTheSearch(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	_, err := unlessInterrupted(ctx, func() []check.Finding {
		interrupt()
		<-t.Context().Done()
		return nil
	})
	require.ErrorIs(t, err, context.Canceled)
}

func TestARestartDoesNotHideAHelpersCrash(t *testing.T) {
	r := &run{Config: Config{Binary: "sh", Dir: t.TempDir()}}
	t.Cleanup(func() { _ = r.stopHelpers() })
	sound, err := r.startHelper("sound", []string{"PORT=7"}, "-c", "echo port $PORT; exec sleep 60")
	require.NoError(t, err)
	port, err := sound.await(t.Context(), `port (\d+)`)
	require.NoError(t, err)
	require.Equal(t, "7", port)
	require.NoError(t, sound.restart())
	require.NoError(t, r.stopHelpers(), "a kill is no crash")

	crashing, err := r.startHelper("crashing", []string{"DIR=" + r.Dir}, "-c", `mkdir "$DIR/once" || exec sleep 60`)
	require.NoError(t, err)
	_, err = crashing.Wait(t.Context())
	require.NoError(t, err)
	require.NoError(t, crashing.restart())
	require.ErrorContains(t, r.stopHelpers(), "crashing ended by itself")
}
