package launch

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/muster/muster/internal/launch/ranks"
)

// flushTimeout is how long output may hold up a node that was told to stop, once
// the grace is over.
const flushTimeout = 2 * time.Second

// Interrupted is the result of a node that a signal stopped.
type Interrupted struct{ Signal syscall.Signal }

func (e Interrupted) Error() string { return "stopped by " + ranks.SignalName(e.Signal) }

// CatchSignals returns this process's signals, for Config.Signals.
func CatchSignals() (_ <-chan os.Signal, release func()) {
	caught := make(chan os.Signal, 8)
	signal.Notify(caught, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2)
	if !signal.Ignored(syscall.SIGHUP) { // or nohup would be undone
		signal.Notify(caught, syscall.SIGHUP)
	}
	// Or else the death of a "tee" would be the job's. Caught, unlike ignored, is not inherited.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	return caught, func() { signal.Stop(caught) }
}

// signals sorts what the launcher is sent.
type signals struct {
	// stopping ends at the first signal to stop. hurried ends at the second, or
	// when the first has had its time.
	stopping, hurried context.Context
	// passing has the signals that are only for the ranks. With no ranks they are dropped.
	passing chan syscall.Signal
	close   func()
}

func relaySignals(ctx context.Context, incoming <-chan os.Signal, grace time.Duration) *signals {
	stopping, stop := context.WithCancelCause(ctx)
	hurried, hurry := context.WithCancel(context.WithoutCancel(ctx))
	s := &signals{stopping: stopping, hurried: hurried, passing: make(chan syscall.Signal), close: func() { hurry(); stop(nil) }}
	go func() {
		defer hurry()
		var overdue <-chan time.Time
		for begun := stopping.Done(); ; {
			select {
			case <-begun:
				begun, overdue = nil, time.After(grace+flushTimeout)
			case <-overdue:
				return
			case <-hurried.Done():
				return
			case received := <-incoming:
				switch sig, _ := received.(syscall.Signal); {
				case sig == syscall.SIGUSR1 || sig == syscall.SIGUSR2:
					select {
					case s.passing <- sig:
					case <-time.After(100 * time.Millisecond):
					}
				case stopping.Err() == nil:
					stop(Interrupted{sig})
				default:
					return
				}
			}
		}
	}()
	return s
}
