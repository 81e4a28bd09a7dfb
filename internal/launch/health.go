package launch

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/util/awake"
)

// ShellCheck returns a health check that runs a shell command. It fails, with the
// command's last line, if that exits with an error or is still running after timeout.
func ShellCheck(command string, timeout time.Duration) func(context.Context) error {
	return func(ctx context.Context) (err error) {
		ctx, cancel := awake.WithTimeout(ctx, timeout)
		check := ranks.Start(ranks.Spec{Command: []string{"sh", "-c", command}, Env: os.Environ(), Stdout: io.Discard,
			Stderr: io.Discard})
		select {
		case <-check.Done():
			for _, f := range check.Failures() {
				err = fmt.Errorf("its health check %s", f.What)
				if f.LastLines != "" {
					err = fmt.Errorf("%w: %s", err, f.LastLines[strings.LastIndex(f.LastLines, "\n")+1:])
				}
			}
		case <-ctx.Done():
			err = fmt.Errorf("its health check did not finish within %v", timeout)
		}
		cancel()
		if stuck := check.Stop(ctx); stuck != nil {
			return stuck
		}
		return err
	}
}
