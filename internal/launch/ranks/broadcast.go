package ranks

import (
	"io"
	"os/exec"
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
	stdin  io.Closer
	exited chan struct{}
	signal syscall.Signal // set before exited closes, as is at
	at     time.Time
}

// NewBroadcastDetector is to be called once the ranks have started. Where there is no "cat", it sees nothing.
func NewBroadcastDetector() *BroadcastDetector {
	d := &BroadcastDetector{exited: make(chan struct{})}
	cmd := exec.Command("cat") //nolint:noctx // it ends with its input
	cmd.Env = []string{}
	cmd.Dir = "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	stdin, err := cmd.StdinPipe()
	if err != nil || cmd.Start() != nil {
		return d
	}
	d.stdin = stdin
	go func() {
		defer close(d.exited)
		if cmd.Wait() != nil && cmd.ProcessState != nil {
			status, _ := cmd.ProcessState.Sys().(syscall.WaitStatus)
			d.signal, d.at = status.Signal(), time.Now()
		}
	}()
	return d
}

// saw reports whether sig has just been sent to every process.
func (d *BroadcastDetector) saw(sig syscall.Signal) bool {
	return wake.Closed(d.exited) && d.signal == sig && time.Since(d.at) < broadcastMemory
}

// Close ends the detector. It may be called again.
func (d *BroadcastDetector) Close() {
	if d.stdin != nil {
		_ = d.stdin.Close()
	}
}
