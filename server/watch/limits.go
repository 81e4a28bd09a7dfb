package watch

import (
	"github.com/dustin/go-humanize"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Limits bound what one member holds for those who wait.
type Limits struct {
	// Watchers bounds the open watches, and Parked the parked waits and queries.
	Watchers, Parked int
	// KeyBytes bounds the keys of the watches and waits together, each with keyCost more.
	KeyBytes int64
}

// DefaultLimits lets 100,000 ranks have ten watches and ten waits each.
var DefaultLimits = Limits{Watchers: 1 << 20, Parked: 1 << 20, KeyBytes: 4 << 30}

// keyCost is about the memory of a place in line.
const keyCost = 128

func keysCost(prefix []byte, keys ...[]byte) (cost int64) {
	for _, key := range keys {
		cost += int64(len(prefix) + len(key) + keyCost)
	}
	return cost
}

// holdKeys needs h.mu. The caller takes cost off h.keyBytes when it is done.
func (h *Hub) holdKeys(cost int64) *pb.Error {
	if h.keyBytes+cost > h.Limits.KeyBytes {
		return pb.Errorf(pb.Code_CODE_TOO_MANY, "the keys of this member's waits and watches would pass their limit of %s", humanize.IBytes(uint64(h.Limits.KeyBytes)))
	}
	h.keyBytes += cost
	return nil
}

func tooMany(what string, most int, flag string) *pb.Error {
	return pb.Errorf(pb.Code_CODE_TOO_MANY, "this member has reached its limit of %d %s (%s)", most, what, flag)
}
