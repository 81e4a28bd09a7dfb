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

	"github.com/muster/muster/internal/launch/awake"
	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/util/interrupt"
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

// Grace is how long ranks have to exit before they are killed.
type Grace struct {
	Usual time.Duration
	// AfterSIGTERM, if it is longer, applies once the node itself has been sent SIGTERM.
	AfterSIGTERM time.Duration
}

// signals sorts what the launcher is sent.
type signals struct {
	// stopping ends at the first signal to stop, and impatient at a second Ctrl-C.
	// hurried ends with that, or when the first has had its time.
	stopping, impatient, hurried context.Context
	// passing has the signals that are only for the ranks. With no ranks they are dropped.
	passing chan syscall.Signal
	close   func()
	limits  Grace
}

func relaySignals(ctx context.Context, incoming <-chan os.Signal, limits Grace) *signals {
	stopping, stop := context.WithCancelCause(ctx)
	impatient, cutShort := context.WithCancel(context.WithoutCancel(ctx))
	hurried, hurry := context.WithCancel(impatient)
	s := &signals{
		stopping: stopping, impatient: impatient, hurried: hurried, limits: limits,
		passing: make(chan syscall.Signal), close: func() { cutShort(); stop(nil) },
	}
	context.AfterFunc(stopping, func() {
		defer hurry()
		awake.Sleep(hurried, s.limit()+flushTimeout)
	})
	go func() {
		var ctrlC interrupt.CtrlC
		for {
			select {
			case <-impatient.Done():
				return
			case received := <-incoming:
				switch sig, _ := received.(syscall.Signal); {
				case sig == syscall.SIGUSR1 || sig == syscall.SIGUSR2:
					select {
					case s.passing <- sig:
					case <-time.After(100 * time.Millisecond):
					}
				case ctrlC.Again(sig):
					cutShort()
				default:
					stop(Interrupted{sig}) // only the first counts
				}
			}
		}
	}()
	return s
}

func (s *signals) limit() time.Duration {
	if errors.Is(context.Cause(s.stopping), Interrupted{syscall.SIGTERM}) {
		return max(s.limits.Usual, s.limits.AfterSIGTERM)
	}
	return s.limits.Usual
}

// grace begins a grace period. A SIGTERM that arrives in the course of it may still lengthen it.
func (s *signals) grace() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(s.impatient)
	go func() {
		defer cancel()
		awake.Sleep(ctx, s.limits.Usual)
		awake.Sleep(ctx, s.limit()-s.limits.Usual)
	}()
	return ctx, cancel
}

// leave allows the other nodes' ranks a grace period, since they may only now be told to stop.
func (s *signals) leave(node *membership.Node) {
	grace, cancel := s.grace()
	defer cancel()
	node.Leave(grace)
}

// explainWait says why a node that was sent SIGTERM may take longer than usual to stop: as the longer grace period
// begins, and again once the usual one is over. It returns by the end of grace.
func (s *signals) explainWait(grace context.Context, running func() []int, firstRank int, flag string, notify func(string)) {
	select {
	case <-s.stopping.Done():
	case <-grace.Done():
	}
	if grace.Err() != nil || s.limit() == s.limits.Usual {
		return
	}
	tell := func(waiting string) {
		if localRanks := running(); len(localRanks) > 0 {
			notify(fmt.Sprintf("%s for %s to exit; under a scheduler, SIGTERM allows up to %v unless %s is given",
				waiting, nameRanks(localRanks, firstRank), s.limit(), flag))
		}
	}
	tell("waiting")
	if awake.Sleep(grace, s.limits.Usual) {
		tell("still waiting")
	}
}

func nameRanks(localRanks []int, firstRank int) string {
	numbers := make([]string, len(localRanks))
	for i, localRank := range localRanks {
		numbers[i] = strconv.Itoa(firstRank + localRank)
	}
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
	report := fmt.Sprintf("%s killed after a grace period of %v, so a save may be incomplete; %s allows more time", who, s.limit(), flag)
	if s.impatient.Err() != nil {
		report = who + " killed at the second Ctrl-C, so a save may be incomplete"
	}
	if unsignalled != "" {
		report += "; " + unsignalled
	}
	return report
}
