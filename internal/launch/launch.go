// Package launch runs one node of a job: in each round that its membership is
// given, it runs the node's ranks.
package launch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/util/iofunc"
)

// Config describes one node of a job.
type Config struct {
	Node    membership.Config
	Command []string
	// Env is what the ranks inherit.
	Env []string
	// RankEnv, if set, returns settings for one rank that override even the round's.
	RankEnv func(localRank int) []string
	// Stdin may be nil.
	Stdin          *os.File
	Stdout, Stderr io.Writer
	// LogDir, if set, also gets each rank's output, in a file for each round.
	LogDir string
	Grace  Grace
	// Signals are passed on to the ranks. All but SIGUSR1 and SIGUSR2 also stop the
	// node, and a second Ctrl-C cuts the grace short.
	Signals <-chan os.Signal
}

// launcher is one call of Run.
type launcher struct {
	Config
	output  sync.Mutex // held while a line of any rank is written
	signals *signals
	// killed reports the ranks that had to be killed when the node was stopped, if any.
	killed string
}

// Run takes part in the job until it is over, and returns its result: nil, a
// *membership.JobError, an Interrupted, or what kept the node from taking part.
// The end of ctx stops the node as SIGTERM would.
func Run(ctx context.Context, cfg Config) error {
	if cfg.LogDir != "" {
		if err := os.MkdirAll(cfg.LogDir, 0o750); err != nil {
			return fmt.Errorf("make the log directory: %w", err)
		}
	}
	l := &launcher{Config: cfg, signals: relaySignals(ctx, cfg.Signals, cfg.Grace)}
	defer l.signals.close()
	node := membership.New(cfg.Node)
	defer l.signals.leave(node)

	for stopping := l.signals.stopping; ; {
		round, err := node.Next(stopping)
		if round != nil {
			err = l.runRound(round)
		}
		switch {
		case l.killed != "":
			return fmt.Errorf("%w; %s", context.Cause(stopping), l.killed)
		case stopping.Err() != nil && (round != nil || err != nil):
			return context.Cause(stopping)
		case round == nil || err != nil:
			return err
		}
	}
}

// runRound returns once the round's ranks are gone.
func (l *launcher) runRound(round *membership.Round) error {
	specs := make([]ranks.Spec, l.Node.Ranks)
	for i := range specs {
		specs[i] = ranks.Spec{
			Command: l.Command, Env: slices.Concat(round.DefaultEnv(), l.Env, round.Env(i)), Stdin: l.Stdin,
			Prefix: fmt.Sprintf("[rank %d] ", round.Rank(i)), Stdout: l.serialized(l.Stdout), Stderr: l.serialized(l.Stderr),
		}
		if l.RankEnv != nil {
			specs[i].Env = append(specs[i].Env, l.RankEnv(i)...)
		}
		if l.LogDir == "" {
			continue
		}
		name := fmt.Sprintf("%s.round%d.rank%d.log", keyrange.Segment(l.Node.RunID), round.GetRound(), round.Rank(i))
		log, err := os.OpenFile(filepath.Join(l.LogDir, name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o640)
		if err != nil {
			l.Node.Notify(fmt.Sprintf("the job goes on, but rank %d has no log in this round: %v", round.Rank(i), err))
			continue
		}
		defer log.Close()
		specs[i].Log = l.watchLog(log)
	}

	group := ranks.Start(specs...)
	round.WatchProgress(group.Inspect)
	sig := l.supervise(round, group)
	succeeded := group.Succeeded()
	release := round.KeepStore()
	if l.signals.stopping.Err() != nil {
		group.Interrupt(sig)
	} else {
		group.InterruptNow(sig)
	}
	grace, cancel := l.signals.grace(round)
	defer cancel()
	const flag = "--shutdown-grace"
	go l.signals.explainWait(grace, group.Running, round.Rank(0), flag, l.Node.Notify)
	err := group.Stop(grace)
	release()
	switch killed := l.signals.describeKill(group.Killed(), round.Rank(0), flag, group.Unsignalled()); {
	case l.signals.stopping.Err() != nil:
		l.killed = killed
	case killed != "" && !succeeded:
		l.Node.Notify(killed)
	}
	flush, cancel := l.signals.flushContext()
	defer cancel()
	group.Flush(flush)
	return err
}

// supervise waits until the ranks are to be stopped, and returns with which signal.
func (l *launcher) supervise(round *membership.Round, group *ranks.Group) syscall.Signal {
	for {
		select {
		case sig := <-l.signals.forwarded:
			group.Signal(sig)
			continue
		case <-l.signals.stopping.Done():
		case <-group.Done():
		case <-round.Ended():
		}
		if l.signals.stopping.Err() != nil {
			round.Fail() // with no failure: the node is leaving
			if cause, ok := errors.AsType[Interrupted](context.Cause(l.signals.stopping)); ok {
				return cause.Signal
			}
			return syscall.SIGTERM
		}
		if group.Succeeded() {
			round.Succeed()
		} else {
			round.Fail(group.Failures()...)
		}
		return syscall.SIGTERM // even after a success, since the ranks may have left processes behind
	}
}

// serialized keeps lines whole. Both streams share one lock, since they are often one pipe.
func (l *launcher) serialized(to io.Writer) io.Writer {
	return iofunc.Writer(func(line []byte) (int, error) {
		l.output.Lock()
		defer l.output.Unlock()
		return to.Write(line)
	})
}

// watchLog reports the first failure to write a log.
func (l *launcher) watchLog(log *os.File) io.Writer {
	var once sync.Once
	return iofunc.Writer(func(p []byte) (int, error) {
		n, err := log.Write(p)
		if err != nil {
			once.Do(func() { l.Node.Notify(fmt.Sprintf("the job goes on, but its log will have gaps: %v", err)) })
		}
		return n, err
	})
}
