package clientport

import (
	"cmp"
	"time"

	"github.com/muster/muster/internal/util/memlimit"
)

// Limits bound what a Port's callers can make it hold. Zero stands for the default.
type Limits struct {
	// Memory is the process's limit. Without one, only large replies are bounded.
	Memory *memlimit.Limit
	// Connections is lowered to what Memory and the open-file limit allow.
	Connections int
	// Streams bounds the gRPC calls under way on one connection. Its client holds back the rest.
	Streams int
	// Idle ends a gRPC connection that has no call. It is also the deadline of a write to any connection.
	Idle time.Duration
}

// DefaultLimits lets each of 100,000 ranks have a connection, or all of them share one.
var DefaultLimits = Limits{Connections: 1 << 17, Streams: 1 << 17, Idle: 10 * time.Minute}

func (l Limits) withDefaults() Limits {
	l.Connections = cmp.Or(l.Connections, DefaultLimits.Connections)
	l.Streams = cmp.Or(l.Streams, DefaultLimits.Streams)
	l.Idle = cmp.Or(l.Idle, DefaultLimits.Idle)
	return l
}
