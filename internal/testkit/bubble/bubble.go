// Package bubble runs a test under a clock of its own.
package bubble

import (
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
)

var underRaceDetector bool

// Test is synctest.Test, on one thread under the race detector.
//
// Go 1.26 gives all the timers of a bubble one detector context, and crashes when two
// threads fire timers at once (go.dev/issue/78156). The detector goes by what orders
// two accesses, so it needs no second thread to see a race.
func Test(t *testing.T, test func(*testing.T)) {
	t.Helper()
	if underRaceDetector {
		defer useOneThread()()
	}
	synctest.Test(t, test) //nolint:forbidigo // the one place that may
}

var oneThread struct {
	sync.Mutex
	users, threadsBefore int
}

// useOneThread sets GOMAXPROCS to 1 until the last of its parallel callers is done.
func useOneThread() (done func()) {
	oneThread.Lock()
	defer oneThread.Unlock()
	if oneThread.users++; oneThread.users == 1 {
		oneThread.threadsBefore = runtime.GOMAXPROCS(1)
	}
	return func() {
		oneThread.Lock()
		defer oneThread.Unlock()
		if oneThread.users--; oneThread.users == 0 {
			runtime.GOMAXPROCS(oneThread.threadsBefore)
		}
	}
}
