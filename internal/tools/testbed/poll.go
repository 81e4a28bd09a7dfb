package testbed

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

const pollInterval = 20 * time.Millisecond

// finalError is a failure that makes poll stop retrying.
type finalError struct{ error }

// poll calls check until it passes, and otherwise returns its last error.
func poll(ctx context.Context, check func() error) error {
	var lastErr error
	for {
		err := check()
		if _, final := errors.AsType[finalError](err); final || err == nil {
			return err
		}
		// A check that the deadline cut short explains nothing.
		if lastErr == nil || ctx.Err() == nil {
			lastErr = err
		}
		if !wake.After(ctx, pollInterval) {
			return fmt.Errorf("%w: %w", ctx.Err(), lastErr)
		}
	}
}
