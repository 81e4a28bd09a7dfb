// Package gcpace paces the garbage collector for a process that keeps its data in
// memory. Go's default lets the heap double: a small one is then collected many
// times a second under load, and a large one takes twice the memory it needs.
package gcpace

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
)

const (
	// The heap may grow by minHeadroomBytes between collections, or by an
	// eighth if that is more.
	minHeadroomBytes = 64 << 20
	headroomDivisor  = 8
	// runtimeMinHeapBytes is the least heap that the runtime reckons with.
	runtimeMinHeapBytes = 4 << 20
)

// Start takes the collector's pacing over for good, unless GOGC is set.
var Start = sync.OnceFunc(func() {
	if os.Getenv("GOGC") == "" {
		adjust(struct{}{})
	}
})

// adjust runs again after each collection, which frees the object it waits on.
func adjust(struct{}) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}}
	metrics.Read(samples)
	debug.SetGCPercent(percent(samples[0].Value.Uint64(), samples[1].Value.Uint64()))
	runtime.AddCleanup(new(*byte), adjust, struct{}{})
}

// percent is the GOGC for a heap. Stacks are as costly to scan as they are
// large, so a member with many connections gets more room.
func percent(liveBytes, stackBytes uint64) int {
	headroom := max(minHeadroomBytes, liveBytes/headroomDivisor, 8*stackBytes)
	return int(100 * headroom / max(liveBytes+stackBytes, runtimeMinHeapBytes))
}
