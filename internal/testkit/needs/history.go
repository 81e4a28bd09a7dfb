package needs

import (
	"fmt"
	"os/exec"
	"testing"
)

// Commit requires git, and a checkout whose history has the commit. A shallow clone may not.
func Commit(tb testing.TB, commit string) {
	tb.Helper()
	output, err := exec.Command(Program(tb, "git"), "cat-file", "-e", commit+"^{commit}").CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, output)
	}
	check(tb, "commit "+commit+" in the checkout's history", err)
}
