package gcpace

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestThePaceFollowsTheHeap(t *testing.T) {
	t.Setenv("GOGC", "")
	Start()
	awaitPercent := func(low, high uint64) {
		require.Eventually(t, func() bool {
			runtime.GC()
			samples := []metrics.Sample{{Name: "/gc/gogc:percent"}}
			metrics.Read(samples)
			return low <= samples[0].Value.Uint64() && samples[0].Value.Uint64() <= high
		}, time.Minute, time.Millisecond)
	}
	awaitPercent(1000, 1600)
	data := make([]byte, 256<<20)
	awaitPercent(24, 25)
	runtime.KeepAlive(data)
	awaitPercent(1000, 1600)

	require.Equal(t, 12, percent(8<<30, 0))
}
