package chaos

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/util/wake"
)

// stopGrace is how long a command has between SIGTERM and SIGKILL.
const stopGrace = 10 * time.Second

// Command is a user's program, to be run under the faults.
type Command struct {
	Args []string
	// A Service survives by still running after the last fault. Any other command
	// must exit with status 0, at most Timeout after it.
	Service        bool
	Timeout        time.Duration
	Stdout, Stderr io.Writer
}

// startedCommand is a run's command. If the run has none, it does nothing.
type startedCommand struct {
	*Command
	group *ranks.Group
	// running ends when the command does, after which faults would test nothing.
	running context.Context
	ended   time.Duration // set before running ends, unless the run was interrupted
}

func (r *run) startCommand(ctx context.Context) *startedCommand {
	if r.Command == nil {
		return &startedCommand{running: ctx}
	}
	endpoints := strings.Join(r.cluster.Endpoints(), ",")
	running, end := context.WithCancel(ctx)
	c := &startedCommand{Command: r.Command, running: running, group: ranks.Start(ranks.Spec{
		Command: r.Command.Args,
		Env:     append(os.Environ(), "MUSTER_ENDPOINTS="+endpoints, "ETCDCTL_ENDPOINTS="+endpoints),
		Stdout:  r.Command.Stdout, Stderr: r.Command.Stderr,
	})}
	r.journal.note("the command starts, with MUSTER_ENDPOINTS=" + endpoints)
	done := c.group.Done()
	go func() {
		defer end()
		<-done
		c.ended = r.load.Now()
	}()
	return c
}

// finish waits for the command as long as it may take, and judges it.
func (c *startedCommand) finish(ctx context.Context, j *journal) []check.Finding {
	if c.Command == nil {
		return nil
	}
	if !c.Service && c.running.Err() == nil {
		j.note(fmt.Sprintf("the faults are over; waiting up to %v for the command to end", c.Timeout))
		wake.After(c.running, c.Timeout)
	}
	if ctx.Err() != nil {
		return nil
	}
	var err error
	what, until := "it was still running", j.now()
	switch {
	case c.running.Err() == nil && !c.Service:
		err = fmt.Errorf("it had not ended %v after the last fault; "+
			"raise --timeout, or give --service if it is not meant to end", c.Timeout)
	case c.running.Err() == nil:
	case !c.group.Succeeded():
		err = fmt.Errorf("it %s at %.1fs", c.group.Failures()[0].What, c.ended.Seconds())
	case c.Service:
		err = fmt.Errorf("it exited with status 0 at %.1fs, but a service must keep running", c.ended.Seconds())
	default:
		what, until = "it exited with status 0", c.ended
	}
	faults := j.faultsBefore(until)
	if _, _, lastLines := c.group.Inspect(0); err != nil && lastLines != "" {
		err = errors.Join(err, errors.New(lastLines))
	} else if err == nil && faults == 0 {
		err = fmt.Errorf("%w: it ended before the first fault", check.ErrInconclusive)
	}
	c.stop()
	return []check.Finding{check.Judge(Survives, err, fmt.Sprintf("%s after %d faults", what, faults))}
}

// stop ends the command and all that it started. It may be called again.
func (c *startedCommand) stop() {
	if c.group == nil {
		return
	}
	grace, cancel := context.WithTimeout(context.Background(), stopGrace)
	defer cancel()
	c.group.Interrupt(syscall.SIGTERM)
	if err := c.group.Stop(grace); err != nil {
		_, _ = fmt.Fprintln(c.Stderr, err)
	}
	c.group.Flush(grace)
	c.group = nil
}
