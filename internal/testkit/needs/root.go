package needs

import (
	"fmt"
	"os"
	"runtime"
	"testing"
)

// Root requires root on Linux, for a test that acts as another user.
func Root(tb testing.TB) {
	tb.Helper()
	if runtime.GOOS != "linux" || os.Geteuid() != 0 {
		check(tb, "root on Linux", fmt.Errorf("this is uid %d on %s", os.Geteuid(), runtime.GOOS))
	}
}
