package ranks

import (
	"context"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

const (
	// broadcastSpread is how long a scheduler may take to signal every process of a job.
	broadcastSpread = 200 * time.Millisecond
	// broadcastMemory is how long after that a request to stop counts as the same one.
	broadcastMemory = 5 * time.Second
)

// BroadcastDetector tells whether the ranks have had a signal already. Slurm and systemd signal every process of a
// job, while Kubernetes and timeout(1) signal only the launcher, which cannot tell the difference by itself.
//
// The detector is an idle "cat" in a session of its own, which only the first kind of signal reaches. A guard would not
// do, since "pkill -f muster" reaches the guards and not the ranks.
type BroadcastDetector struct {
	// Close ends the detector. It may be called again.
	Close context.CancelFunc
	// seen has the time at which each signal arrived.
	seen sync.Map
}

// NewBroadcastDetector is to be called once the ranks have started. Where there is no "cat", it sees nothing.
func NewBroadcastDetector() *BroadcastDetector {
	ctx, stop := context.WithCancel(context.Background())
	d := &BroadcastDetector{Close: stop}
	d.start(ctx)
	return d
}

// start runs a "cat", and another whenever a signal has ended it, since Slurm may send SIGUSR1 ahead of SIGTERM.
func (d *BroadcastDetector) start(ctx context.Context) {
	cmd := exec.CommandContext(ctx, "cat")
	cmd.Env = []string{}
	cmd.Dir = "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// The pipe ends it if this process is killed.
	if _, err := cmd.StdinPipe(); err != nil || cmd.Start() != nil {
		return
	}
	go func() {
		if cmd.Wait() == nil || cmd.ProcessState == nil {
			return
		}
		if status, _ := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
			d.seen.Store(status.Signal(), time.Now())
			if wake.After(ctx, broadcastSpread) {
				d.start(ctx)
			}
		}
	}()
}

// saw reports whether sig has just been sent to every process. It reports each such signal once.
func (d *BroadcastDetector) saw(sig syscall.Signal) bool {
	at, ok := d.seen.LoadAndDelete(sig)
	return ok && time.Since(at.(time.Time)) < broadcastMemory
}
