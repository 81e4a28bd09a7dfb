package needs

import (
	"os/exec"
	"testing"
)

// UserNamespaces requires a kernel that lets this user make them, and util-linux.
func UserNamespaces(tb testing.TB) {
	tb.Helper()
	check(tb, "user namespaces", exec.Command("unshare", "--map-root-user", "--mount", "nsenter", "--version").Run())
}
