package bench

import (
	"math"
	"sync/atomic"
	"time"
)

// Buckets are 0.5% wide, and reach from a nanosecond to over a day.
const (
	bucketsPerE = 200
	buckets     = 33 * bucketsPerE
)

// histogram takes durations from any number of goroutines, in constant space.
type histogram [buckets]atomic.Int64

func (h *histogram) record(d time.Duration) {
	h[min(int(math.Log(float64(max(d, 1)))*bucketsPerE), buckets-1)].Add(1)
}

// millis is the duration that the given share of those recorded did not exceed.
func (h *histogram) millis(share float64) float64 {
	var total, seen int64
	for i := range h {
		total += h[i].Load()
	}
	for i := range h {
		if seen += h[i].Load(); seen > 0 && float64(seen) >= share*float64(total) {
			return math.Round(math.Exp(float64(i+1)/bucketsPerE)/1e3) / 1e3
		}
	}
	return 0
}

func (h *histogram) detail(what string) Detail {
	return Detail{what, h.millis(0.5), h.millis(0.99), h.millis(1)}
}
