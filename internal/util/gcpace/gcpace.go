// Package gcpace paces the garbage collector for a process that keeps its data in
// memory. Go's default lets the heap double: a small one is then collected many
// times a second under load, and a large one takes twice the memory it needs.
package gcpace

import (
	"cmp"
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"sync/atomic"
)

const (
	// The heap may grow by minHeadroomBytes between collections, or by an
	// eighth if that is more.
	minHeadroomBytes = 64 << 20
	headroomDivisor  = 8
	// runtimeMinHeapBytes is the least heap that the runtime reckons with.
	runtimeMinHeapBytes = 4 << 20
)

// maxHeadroomBytes is zero if there is no cap.
var maxHeadroomBytes atomic.Uint64

// Start takes the collector's pacing over for good. If GOGC is set, only CapHeadroom changes it.
var Start = sync.OnceFunc(func() {
	var chosen int
	if os.Getenv("GOGC") != "" {
		if chosen = debug.SetGCPercent(100); chosen < 0 { // "off"
			chosen = math.MaxInt32
		}
		chosen = max(chosen, 1)
	}
	adjust(chosen)
})

// CapHeadroom bounds the garbage that gathers between collections, from the next one on. Zero lifts the bound.
func CapHeadroom(bytes int64) { maxHeadroomBytes.Store(uint64(bytes)) }

// adjust runs again after each collection, which frees the object it waits on. chosen is the user's GOGC, or zero.
func adjust(chosen int) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}}
	metrics.Read(samples)
	live, stacks := samples[0].Value.Uint64(), samples[1].Value.Uint64()
	pace := cmp.Or(chosen, percent(live, stacks))
	if most := maxHeadroomBytes.Load(); most > 0 {
		pace = min(pace, max(int(100*most/max(live+stacks, runtimeMinHeapBytes)), 1))
	}
	debug.SetGCPercent(pace)
	runtime.AddCleanup(new(*byte), adjust, chosen)
}

// percent is the GOGC for a heap. Stacks are as costly to scan as they are
// large, so a member with many connections gets more room.
func percent(liveBytes, stackBytes uint64) int {
	headroom := max(minHeadroomBytes, liveBytes/headroomDivisor, 8*stackBytes)
	return int(100 * headroom / max(liveBytes+stackBytes, runtimeMinHeapBytes))
}
