// Package memlimit keeps a process within a memory limit. It sets Go's own limit
// and measures the heap, so that those who hold memory can shed load in time.
package memlimit

import (
	"context"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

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

// These are percentages of the limit. The levels go by the live heap and the stacks. What lies above
// Go's limit is for the program's code, the kernel's socket buffers, and bursts that outrun the collector.
var levelPercents = [...]int64{High: 55, Critical: 65, Exhausted: 72}

const (
	goLimitPercent = 80
	// overrunPercent counts garbage too. The collector has then fallen behind.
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

// Used is the latest measurement of the live heap and the stacks.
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
	ctx, cancel := context.WithCancel(context.Background())
	go l.measure(ctx)
	go l.collectWhileHigh(ctx)
	return func() {
		cancel()
		debug.SetMemoryLimit(before)
	}
}

func (l *Limit) measure(ctx context.Context) {
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"},
		{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"},
	}
	value := func(i int) int64 { return int64(samples[i].Value.Uint64()) }
	for pause := time.Duration(0); wake.After(ctx, pause); {
		metrics.Read(samples)
		l.Observe(value(0)+value(1), value(2)-value(3))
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
