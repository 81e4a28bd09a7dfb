// Package bubble runs a test under a clock of its own.
package bubble

import (
	"runtime"
	"testing"
	"testing/synctest"
)

var underRaceDetector bool

// Test is synctest.Test, on one thread under the race detector. It is not for parallel tests.
//
// Go 1.26 gives all the timers of a bubble one detector context, and crashes when two
// threads fire timers at once (go.dev/issue/78156). The detector goes by what orders
// two accesses, so it needs no second thread to see a race.
func Test(t *testing.T, test func(*testing.T)) {
	t.Helper()
	if underRaceDetector {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	}
	synctest.Test(t, test) //nolint:forbidigo // the one place that may
}
