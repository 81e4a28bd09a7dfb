// Package metering measures the calls that a member or a proxy serves, and bounds the
// memory of those it holds. Nothing here allocates or locks for a call that succeeds.
package metering

import (
	"sync/atomic"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/client_golang/prometheus"

	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// DefaultPendingBytes has room for two small calls from each of 100,000 ranks, and more.
	DefaultPendingBytes = 1 << 30
	// callCost is about the stack of the goroutine that holds a call.
	callCost = 4 << 10
)

// Budget is a number of bytes that callers share. Nobody waits for it.
type Budget struct {
	most int64
	used atomic.Int64
}

// NewBudget returns a budget of which nothing is taken.
func NewBudget(bytes int64) *Budget { return &Budget{most: bytes} }

// Take reports whether there was room.
func (b *Budget) Take(bytes int64) bool {
	// A lone taker always finds room, or it would try for ever.
	if used := b.used.Add(bytes); used > b.most && used != bytes {
		b.Return(bytes)
		return false
	}
	return true
}

// Return gives back what was taken.
func (b *Budget) Return(bytes int64) { b.used.Add(-bytes) }

// Used is how much is taken.
func (b *Budget) Used() int64 { return b.used.Load() }

// Metrics are those of a budget for pending calls.
func (b *Budget) Metrics() []prometheus.Collector {
	return []prometheus.Collector{
		Gauge("muster_pending_bytes", "Memory of the calls that await a quorum or their turn.", b.Used),
		Gauge("muster_pending_bytes_limit", "The value of --max-pending-bytes.", func() int64 { return b.most }),
	}
}

// Admit takes room for a request, and says how much to return.
func (b *Budget) Admit(req *pb.Request) (taken int64, err *pb.Error) {
	if taken = int64(req.SizeVT() + callCost); !b.Take(taken) {
		return 0, pb.Errorf(pb.Code_CODE_BUSY, "too many calls are waiting: they have reached the limit of %s (--max-pending-bytes); try again later",
			humanize.IBytes(uint64(b.most)))
	}
	return taken, nil
}
