// Package sandbox gives a task's processes a view of the file system in which some
// paths are covered. Everything else, such as devices, the network and the user's
// home, is as it was.
//
// The view is a mount namespace, in a user namespace that maps each id to itself.
// That needs no privilege, and closes /proc/PID/root of every process outside. All of
// a task's processes share the two, so that they can still reach each other's memory.
// Landlock would not do: it cannot close a folder in the user's home without also
// closing whatever is made beside it later.
package sandbox

import (
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
)

// View says what a sandbox covers. Its paths are absolute.
type View struct {
	// Hide are folders and files that appear empty. They need not exist, and inner ones come first.
	Hide []string
	// Keep are folders that stay as they are, though they lie in those.
	Keep []string
}

// Sandbox can be entered until Close. A nil Sandbox changes nothing.
type Sandbox struct {
	nsenter string
	// holder is a process in the namespaces. It and its ancestor, parent, run until stdin is closed.
	holder int
	parent *exec.Cmd
	stdin  io.Closer
}

const (
	// deferredName is the variable that holds a script to restore the deferred ones.
	deferredName = "MUSTER_DEFERRED_ENV"
	// enter runs inside. A working directory that was opened outside would lead around the covers.
	enter = `cd -- "$0" || exit; eval "$` + deferredName + `"; unset ` + deferredName + `; exec -- "$@"`
)

// deferredPrefixes begin the variables that could have nsenter load a job's code while it is still outside.
var deferredPrefixes = []string{"LD_", "GCONV_PATH=", "GLIBC_TUNABLES=", "LOCPATH=", "NLSPATH="}

// Command returns a command that becomes the given one, inside and in dir, with the
// same process id. Its environment must come from Environment.
func (s *Sandbox) Command(dir string, command []string) []string {
	if s == nil {
		return command
	}
	return slices.Concat([]string{
		s.nsenter, "--target", fmt.Sprint(s.holder), "--user", "--mount", "--preserve-credentials", "--",
		"/bin/bash", "-p", "-c", enter, dir,
	}, command)
}

// Environment returns the environment that a Command needs in order to pass on env.
func (s *Sandbox) Environment(env []string) (outer []string) {
	if s == nil {
		return env
	}
	restore := deferredName + "="
	for _, setting := range env {
		begins := func(prefix string) bool { return strings.HasPrefix(setting, prefix) }
		if slices.ContainsFunc(deferredPrefixes, begins) {
			restore += "export '" + strings.ReplaceAll(setting, "'", `'\''`) + "';"
		} else {
			outer = append(outer, setting)
		}
	}
	return append(outer, restore)
}

// Close leaves the processes that are inside as they are.
func (s *Sandbox) Close() {
	if s != nil {
		_ = s.stdin.Close()
		_ = s.parent.Wait() // nothing depends on how it ends
	}
}

// Check reports why this machine cannot run a command with that view, if it cannot.
func Check(view View) error {
	s, err := New(view)
	if err != nil {
		return err
	}
	defer s.Close()
	command := s.Command("/", []string{"/bin/bash", "-c", ":"})
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Env = s.Environment(nil)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("enter a user namespace: %w: %s", err, strings.TrimSpace(string(output)))
	}
	return nil
}
