package agent

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// hideFromJobs keeps the user's other processes out of this one's environment and memory.
func hideFromJobs() error {
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("hide the agent's credentials from its jobs: %w", err)
	}
	return nil
}
