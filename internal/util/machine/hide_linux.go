package machine

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// HideFromJobs keeps the user's other processes out of this one's environment and memory.
func HideFromJobs() error {
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("hide credentials from jobs: %w", err)
	}
	return nil
}
