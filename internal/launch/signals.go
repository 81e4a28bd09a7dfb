package launch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/interrupt"
	"github.com/muster/muster/internal/util/lists"
)

// flushTimeout is how long unread output may delay a node that was told to stop, once the grace period is over.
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
	return caught, func() { signal.Stop(caught) }
}

// Grace is how long ranks have to exit before they are killed.
type Grace struct {
	Usual time.Duration
	// Scheduled means that there is no limit once the node itself has been sent SIGTERM. A scheduler sends SIGKILL
	// when its own grace period ends, and does not say when that will be.
	Scheduled bool
}

// signals turns the signals that the launcher receives into contexts.
type signals struct {
	// stopping ends at the first signal to stop, and killing at a second Ctrl-C.
	stopping, killing context.Context
	// overdue is closed one usual grace period after stopping has ended.
	overdue chan struct{}
	// forwarded has the signals that are only for the ranks. They are dropped while there are no ranks.
	forwarded chan syscall.Signal
	close     func()
	limits    Grace
}

func relaySignals(ctx context.Context, incoming <-chan os.Signal, limits Grace) *signals {
	stopping, stop := context.WithCancelCause(ctx)
	killing, kill := context.WithCancel(context.WithoutCancel(ctx))
	s := &signals{
		stopping: stopping, killing: killing, overdue: make(chan struct{}), limits: limits,
		forwarded: make(chan syscall.Signal), close: func() { kill(); stop(nil) },
	}
	context.AfterFunc(stopping, func() {
		defer close(s.overdue)
		awake.Sleep(killing, limits.Usual)
	})
	go func() {
		var ctrlC interrupt.CtrlC
		for {
			select {
			case <-killing.Done():
				return
			case received := <-incoming:
				switch sig, _ := received.(syscall.Signal); {
				case sig == syscall.SIGUSR1 || sig == syscall.SIGUSR2:
					select {
					case s.forwarded <- sig:
					case <-time.After(100 * time.Millisecond):
					}
				case ctrlC.Again(sig):
					kill()
				default:
					stop(Interrupted{sig}) // only the first counts
				}
			}
		}
	}()
	return s
}

// unlimited reports whether only the scheduler may end the grace period.
func (s *signals) unlimited() bool {
	return s.limits.Scheduled && errors.Is(context.Cause(s.stopping), Interrupted{syscall.SIGTERM})
}

// grace begins the grace period of a round's ranks. While another node is leaving, they have at least as long as its
// ranks. A SIGTERM that arrives during the period may still lift its limit. round may be nil.
func (s *signals) grace(round *membership.Round) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(s.killing)
	go func() {
		if round != nil {
			round.AwaitLeavers(s.stopping)
		}
		if awake.Sleep(ctx, s.limits.Usual) && !s.unlimited() {
			cancel()
		}
	}()
	return ctx, cancel
}

// flushContext bounds the wait for the ranks' last output. There is no bound unless the node is told to stop.
func (s *signals) flushContext() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(s.killing)
	go func() {
		defer cancel()
		select {
		case <-s.overdue:
			awake.Sleep(ctx, flushTimeout)
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

// leave serves the store to the other nodes' ranks for their grace period, which may only now begin. Under a
// scheduler that has no limit, since any of those nodes may have been sent SIGTERM.
func (s *signals) leave(node *membership.Node) {
	if s.limits.Scheduled {
		node.Leave(s.killing)
		return
	}
	grace, cancel := s.grace(nil)
	defer cancel()
	node.Leave(grace)
}

// explainWait says why a node that was sent SIGTERM may take longer than usual to stop. It says so at once, and again
// after the usual grace period. It returns by the end of grace.
func (s *signals) explainWait(
	grace context.Context, running func() []int, firstRank int, flag string, notify func(string),
) {
	select {
	case <-s.stopping.Done():
	case <-grace.Done():
	}
	if grace.Err() != nil || !s.unlimited() {
		return
	}
	tell := func(waiting string) {
		if localRanks := running(); len(localRanks) > 0 {
			notify(fmt.Sprintf("%s for %s to exit; under a scheduler, SIGTERM sets no time limit unless %s is given",
				waiting, nameRanks(localRanks, firstRank), flag))
		}
	}
	tell("waiting")
	if awake.Sleep(grace, s.limits.Usual) {
		tell("still waiting")
	}
}

func nameRanks(localRanks []int, firstRank int) string {
	numbers := lists.Map(localRanks, func(localRank int) string { return strconv.Itoa(firstRank + localRank) })
	if len(numbers) == 1 {
		return "rank " + numbers[0]
	}
	return "ranks " + strings.Join(numbers, ", ")
}

// describeKill is for ranks that outlasted their grace period, which flag sets. It is empty if there were none.
func (s *signals) describeKill(localRanks []int, firstRank int, flag, unsignalled string) string {
	if len(localRanks) == 0 {
		return ""
	}
	who := nameRanks(localRanks, firstRank) + " was"
	if len(localRanks) > 1 {
		who = nameRanks(localRanks, firstRank) + " were"
	}
	report := fmt.Sprintf("%s killed after a grace period of %v, so a save may be incomplete; %s allows more time",
		who, s.limits.Usual, flag)
	if s.killing.Err() != nil {
		report = who + " killed at the second Ctrl-C, so a save may be incomplete"
	}
	if unsignalled != "" {
		report += "; " + unsignalled
	}
	return report
}
