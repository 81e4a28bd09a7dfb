//go:build !linux

package testbed

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
)

var errNoNamespaces = errors.New("network namespaces need Linux")

// tieToParent leaves the child in the terminal's process group, where Ctrl-C
// reaches it: only Linux can signal a child when its parent dies.
func tieToParent(*exec.Cmd, bool) {}

func signalGroup(leader *os.Process, signal syscall.Signal) { _ = leader.Signal(signal) }

func unshare(*exec.Cmd) error { return errNoNamespaces }

func inNetworkOf(int, func()) error { return errNoNamespaces }
