package clikit

import (
	"fmt"
	"os/exec"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/util/cmdtree"
)

// Unless returns a message if ok is false, and "" otherwise.
func Unless(ok bool, format string, args ...any) string {
	if ok {
		return ""
	}
	return fmt.Sprintf(format, args...)
}

func Within(flag string, n, least, most int) string {
	return Unless(least <= n && n <= most, "%s is %d, but must be from %d to %d", flag, n, least, most)
}

// CheckCommand finds a mistyped command before it costs the other nodes a restart.
func CheckCommand(cmd *cobra.Command, command []string) error {
	if len(command) == 0 {
		return cmdtree.Usagef(cmd, "there is no command to run; usage: %s", cmd.UseLine())
	}
	_, err := exec.LookPath(command[0])
	if err != nil && strings.HasSuffix(command[0], ".py") {
		return fmt.Errorf("%w; name the interpreter too, as in: python %s", err, command[0])
	}
	return err
}
