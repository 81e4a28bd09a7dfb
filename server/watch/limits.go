package watch

import (
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/util/memlimit"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Limits bound what one member holds for those who wait.
type Limits struct {
	// Watchers bounds the open watches, and Parked the parked waits and queries.
	Watchers, Parked int
	// Memory bounds a response, and stops calls from parking while it is short. It may be nil.
	Memory *memlimit.Limit
}

// DefaultLimits lets 100,000 ranks have ten watches and ten waits each.
var DefaultLimits = Limits{Watchers: 1 << 20, Parked: 1 << 20}

// admitWait says why no further call may park. It needs h.mu.
func (h *Hub) admitWait() *pb.Error {
	switch {
	case len(h.parked) >= h.Limits.Parked:
		return tooMany("waits", h.Limits.Parked, "--max-waiters")
	case h.Limits.Memory.At(memlimit.High):
		return metering.Busy(h.Limits.Memory, "waits")
	}
	return nil
}

func tooMany(what string, most int, flag string) *pb.Error {
	return pb.Errorf(pb.Code_CODE_TOO_MANY, "this member has reached its limit of %d %s (%s)", most, what, flag)
}
