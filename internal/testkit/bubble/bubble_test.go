package bubble

import (
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// A timer that is due when it is read fires on its reader's thread.
func TestManyGoroutinesMayFireTimersAtOnce(t *testing.T) {
	threads := runtime.GOMAXPROCS(0)
	Test(t, func(t *testing.T) {
		now := time.Now()
		var readers sync.WaitGroup
		for range 8 {
			readers.Go(func() {
				for range 5000 {
					assert.True(t, now.Equal(<-time.After(0)))
				}
			})
		}
		readers.Wait()
	})
	assert.Equal(t, threads, runtime.GOMAXPROCS(0))
}
