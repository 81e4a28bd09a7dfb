package testbed

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"
)

// WithSlowSyncs returns a program, made in dir, that runs binary with a delay added to every sync.
// strace adds it in the kernel, so it works alike for muster and etcd, on every file that they sync.
func WithSlowSyncs(dir, binary string, delay time.Duration) (string, error) {
	strace, err := exec.LookPath("strace")
	if err != nil {
		return "", err
	}
	if binary, err = exec.LookPath(binary); err != nil {
		return "", err
	}
	// With -D the member keeps the script's process id, so signals and exit statuses are its own.
	script := fmt.Sprintf(
		"#!/bin/sh\nexec %q -D -f --seccomp-bpf -qq -o /dev/null -e signal=none -e trace=fsync,fdatasync "+
			"-e inject=fsync,fdatasync:delay_exit=%d %q \"$@\"\n", strace, delay.Microseconds(), binary)
	path := filepath.Join(dir, "slow-syncs")
	return path, os.WriteFile(path, []byte(script), 0o700)
}

// Distance puts a round trip between every two members on loopback, until Heal.
func (c *Cluster) Distance(roundTrip time.Duration) {
	for _, to := range c.Members {
		to.peers.link(anyone).Delay(roundTrip / 2) // etcd's probes do not say whose they are
		for _, from := range c.Others(to) {
			from.LinkTo(to).Delay(roundTrip / 2)
		}
	}
}
