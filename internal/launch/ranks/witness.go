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

// Witness tells whether the ranks have had a signal already. Slurm and systemd signal every process of a job, while
// Kubernetes and timeout(1) signal only the launcher, which cannot tell the difference by itself.
//
// The witness is an idle "cat" in a session of its own, which only the first kind of signal reaches. A guard would not
// do, since "pkill -f muster" reaches the guards and not the ranks.
type Witness struct {
	stdin  io.Closer
	exited chan struct{}
	signal syscall.Signal // set before that closes, as is at
	at     time.Time
}

// NewWitness is for ranks that have started. Where there is no "cat", it sees nothing.
func NewWitness() *Witness {
	w := &Witness{exited: make(chan struct{})}
	cmd := exec.Command("cat") //nolint:noctx // it ends with its input
	cmd.Env, cmd.Dir, cmd.SysProcAttr = []string{}, "/", &syscall.SysProcAttr{Setsid: true}
	stdin, err := cmd.StdinPipe()
	if err != nil || cmd.Start() != nil {
		return w
	}
	w.stdin = stdin
	go func() {
		defer close(w.exited)
		if cmd.Wait() != nil && cmd.ProcessState != nil {
			status, _ := cmd.ProcessState.Sys().(syscall.WaitStatus)
			w.signal, w.at = status.Signal(), time.Now()
		}
	}()
	return w
}

// saw reports whether sig has just been sent to every process.
func (w *Witness) saw(sig syscall.Signal) bool {
	return wake.Closed(w.exited) && w.signal == sig && time.Since(w.at) < broadcastMemory
}

// Close ends the witness. It may be called again.
func (w *Witness) Close() {
	if w.stdin != nil {
		_ = w.stdin.Close()
	}
}
