package testbed

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const pollInterval = 20 * time.Millisecond

// finalError is a failure that waiting will not cure.
type finalError struct{ error }

// poll calls check until it passes, and otherwise says what it last objected to.
func poll(ctx context.Context, check func() error) error {
	var objection error
	for {
		err := check()
		if _, final := errors.AsType[finalError](err); final || err == nil {
			return err
		}
		// A check that the deadline cut short explains nothing.
		if objection == nil || ctx.Err() == nil {
			objection = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), objection)
		case <-time.After(pollInterval):
		}
	}
}
