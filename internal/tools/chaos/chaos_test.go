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
