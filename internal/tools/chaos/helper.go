package chaos

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"

	"github.com/muster/muster/internal/tools/testbed"
)

// helper is a proxy or an agent, through all its restarts. It is for one goroutine at a time.
type helper struct {
	// Process is nil while the helper is stopped.
	*testbed.Process
	name, binary, log string
	args, env         []string
	// failure has its crashes, and the starts that failed.
	failure error
}

// startHelper runs a subcommand of muster until stopHelpers, at the latest.
func (r *run) startHelper(name string, env []string, args ...string) (*helper, error) {
	h := &helper{name: name, binary: r.Binary, log: filepath.Join(r.Dir, name+".log"), args: args, env: env}
	r.helpers = append(r.helpers, h)
	return h, h.restart()
}

// stopHelpers returns the helpers' failures. It may be called again.
func (r *run) stopHelpers() (err error) {
	for _, h := range r.helpers {
		h.stop()
		err = errors.Join(err, h.failure)
	}
	return err
}

func (h *helper) restart() (err error) {
	h.stop()
	cmd := exec.Command(h.binary, h.args...)
	cmd.Env = append(testbed.Environ(), h.env...)
	h.Process, err = testbed.StartProcess(cmd, h.log, h.log)
	h.failure = errors.Join(h.failure, err)
	return err
}

func (h *helper) stop() {
	if h.Process == nil {
		return
	}
	if h.Exited() {
		h.failure = errors.Join(h.failure, fmt.Errorf("%s ended by itself:\n%s", h.name, testbed.Tail(h.Output())))
	}
	h.Kill()
	h.Process = nil
}

// await waits for a line of the log that matches pattern, and returns the pattern's last group.
func (h *helper) await(ctx context.Context, pattern string) (string, error) {
	match, err := h.WaitLine(ctx, regexp.MustCompile(pattern))
	if err != nil {
		return "", fmt.Errorf("%w\n%s", err, testbed.Tail(h.Output()))
	}
	return match[len(match)-1], nil
}
