// Package memlimit keeps a process within a memory limit. It sets Go's own limit
// and measures the heap, so that those who hold memory can shed load in time.
package memlimit

import (
	"context"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/muster/muster/internal/util/gcpace"
	"github.com/muster/muster/internal/util/wake"
)

// Level says how near the process is to its limit.
type Level int32

const (
	// Normal needs no action.
	Normal Level = iota
	// High is the level at which to refuse what would hold memory for long.
	High
	// Critical is the level at which to refuse all that can be refused.
	Critical
	// Exhausted is the level at which to take memory back.
	Exhausted
)

// These are percentages of the limit. The levels go by the heap and the stacks. What lies above
// Go's limit is for the program's code, the kernel's socket buffers, and bursts that outrun the collector.
var levelPercents = [...]int64{High: 55, Critical: 65, Exhausted: 72}

const (
	goLimitPercent = 80
	// garbagePercent is how much garbage may gather between collections. What the heap has beyond that counts as used.
	garbagePercent = 6
	// overrunPercent is for all that the runtime holds.
	overrunPercent = 86

	// assumedBytes is the size of a nil Limit.
	assumedBytes = 8 << 30
	// lastingAfter is how long a level must hold to be more than a burst.
	lastingAfter = 5 * time.Second
	// maxAwaiting bounds the callers of Await, who hold memory themselves.
	maxAwaiting = 1024
	// PollInterval is how often a level is worth looking at.
	PollInterval = 10 * time.Millisecond
)

// Limit is the memory that a process may use. A nil Limit has 8 GiB, and is always at Normal.
type Limit struct {
	bytes          int64
	used, awaiting atomic.Int64
	// unmeasured is what callers have allocated since the last measurement.
	unmeasured atomic.Int64
	// behind says that more has been allocated since the last collection than its pacing allows.
	enforced, behind atomic.Bool
	measuring        sync.Mutex
	// reached has the time since which each level has held, or nil.
	reached [Exhausted + 1]atomic.Pointer[time.Time]
}

// New returns a limit that stays at Normal until Enforce or Observe is called.
func New(bytes int64) *Limit { return &Limit{bytes: bytes} }

// Bytes is the size of the limit.
func (l *Limit) Bytes() int64 {
	if l == nil {
		return assumedBytes
	}
	return l.bytes
}

// String names the limit in a message.
func (l *Limit) String() string { return "--memory-limit of " + humanize.IBytes(uint64(l.Bytes())) }

// Used is the latest measurement of the heap and the stacks.
func (l *Limit) Used() int64 {
	if l == nil {
		return 0
	}
	return l.used.Load()
}

// At reports whether the process is at a level or above it. It costs one atomic load.
func (l *Limit) At(level Level) bool { return l != nil && l.reached[level].Load() != nil }

// For is how long the process has been at a level or above it.
func (l *Limit) For(level Level) time.Duration {
	if l != nil {
		if since := l.reached[level].Load(); since != nil {
			return time.Since(*since)
		}
	}
	return 0
}

// Lasting reports whether a level has held for so long that shedding load will not end it.
func (l *Limit) Lasting(level Level) bool { return l.For(level) >= lastingAfter }

// Await waits out a burst, and reports whether the process is then below a level.
func (l *Limit) Await(ctx context.Context, level Level) bool {
	if !l.At(level) {
		return true
	}
	defer l.awaiting.Add(-1)
	if l.awaiting.Add(1) > maxAwaiting {
		return false
	}
	for l.At(level) {
		if l.Lasting(level) || !wake.After(ctx, PollInterval) {
			return false
		}
	}
	return true
}

// Observe sets the level from the memory in use, and from all that the Go runtime holds.
func (l *Limit) Observe(usedBytes, heldBytes int64) {
	l.used.Store(usedBytes)
	for level := High; level <= Exhausted; level++ {
		if usedBytes < l.percent(levelPercents[level]) && heldBytes < l.percent(overrunPercent) {
			l.reached[level].Store(nil)
		} else if !l.At(level) {
			l.reached[level].Store(new(time.Now()))
		}
	}
}

func (l *Limit) percent(n int64) int64 { return l.bytes / 100 * n }

// Enforce sets Go's limit, unless GOMEMLIMIT is lower, and measures the heap until stop is called.
// It concerns the whole process, so it is for a command to call.
func (l *Limit) Enforce() (stop func()) {
	before := debug.SetMemoryLimit(-1)
	debug.SetMemoryLimit(min(before, l.percent(goLimitPercent)))
	gcpace.CapHeadroom(l.percent(garbagePercent))
	l.enforced.Store(true)
	ctx, cancel := context.WithCancel(context.Background())
	go l.measureUntil(ctx)
	go l.collectWhileHigh(ctx)
	return func() {
		cancel()
		gcpace.CapHeadroom(0)
		debug.SetMemoryLimit(before)
	}
}

// Allocated is for code that a client can make allocate quickly. It measures the heap if much has been allocated,
// since the goroutine that does so otherwise has to wait its turn behind thousands.
//
// If memory is critical and the collector has fallen behind, it waits for a collection. Go itself stops holding
// allocations back once collecting takes half the CPU. Small allocations, such as a renewal's, never wait.
func (l *Limit) Allocated(bytes int64) {
	const smallBytes = 4 << 10
	if l == nil || bytes < smallBytes || !l.enforced.Load() {
		return
	}
	if l.unmeasured.Add(bytes) > l.percent(1) {
		l.measure()
	}
	if l.At(Critical) && l.behind.Load() {
		runtime.GC()
		l.measure()
	}
}

// measure does not go by the live heap alone, which is known only after a collection. A burst is faster than that.
func (l *Limit) measure() {
	l.measuring.Lock()
	defer l.measuring.Unlock()
	l.unmeasured.Store(0)
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/objects:bytes"},
		{Name: "/memory/classes/heap/stacks:bytes"},
		{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"},
	}
	metrics.Read(samples)
	value := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	live, objects, stacks, held := value(0), value(1), value(2), value(3)-value(4)
	l.behind.Store(objects-live > l.percent(garbagePercent))
	l.Observe(max(live, objects-l.percent(garbagePercent))+stacks, held)
}

func (l *Limit) measureUntil(ctx context.Context) {
	for pause := time.Duration(0); wake.After(ctx, pause); {
		l.measure()
		// No burst allocates more than about 4 bytes in a nanosecond, so a process with room can sleep longer.
		room := l.percent(levelPercents[High]) - l.Used()
		pause = min(max(time.Duration(room/4), PollInterval), time.Second)
	}
}

// collectWhileHigh keeps the measurement fresh. Only a collection shows that memory has been
// freed, and a process that sheds its load allocates too little to start one.
func (l *Limit) collectWhileHigh(ctx context.Context) {
	for wake.After(ctx, min(max(l.For(High)/4, 250*time.Millisecond), 2*time.Second)) {
		if l.At(High) {
			runtime.GC()
		}
	}
}
