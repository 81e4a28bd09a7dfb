package serverflags

import (
	"errors"
	"math"
	"strconv"

	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/server"
)

func addLimitFlags(flags *pflag.FlagSet, limits *server.Limits) {
	*limits = server.DefaultLimits
	flags.Var((*quotaSize)(&limits.QuotaBytes), "quota-backend-bytes", "the size at which the store refuses to grow; 0 is the default, and -1 no limit")
	flags.Var(limitFlag[int64]{&limits.Leases}, "max-leases", "the most leases in the cluster")
	flags.Var(limitFlag[int]{&limits.Watchers}, "max-watchers", "the most watches open on this member")
	flags.Var(limitFlag[int]{&limits.Waiters}, "max-waiters", "the most waits parked on this member")
}

// AddPortLimits adds those that a proxy has too.
func AddPortLimits(flags *pflag.FlagSet, limits *clientport.Limits, pendingBytes *int64) {
	*limits, *pendingBytes = clientport.DefaultLimits, server.DefaultLimits.PendingBytes
	flags.Var(limitFlag[int]{&limits.Connections}, "max-connections", "the most connections of gRPC and HTTP clients, if the open-file limit allows")
	flags.Var(limitFlag[int]{&limits.Streams}, "max-concurrent-streams", "the most gRPC calls under way on one connection")
	flags.Var((*byteSize)(&limits.CallBytes), "max-call-bytes", "memory for the open gRPC calls of all connections, at 16 KiB and its request for each")
	flags.Var((*byteSize)(&limits.ReplyBytes), "max-reply-bytes", "memory for replies that clients have yet to take")
	flags.Var((*byteSize)(pendingBytes), "max-pending-bytes", "memory for calls that await a quorum or their turn")
}

// quotaSize is a byteSize that also takes etcd's zero and negative numbers.
type quotaSize byteSize

func (s *quotaSize) Type() string   { return "size" }
func (s *quotaSize) String() string { return (*byteSize)(s).String() }

func (s *quotaSize) Set(text string) error {
	if n, err := strconv.ParseInt(text, 10, 64); err == nil && n <= 0 {
		*s = quotaSize(n)
		return nil
	}
	return (*byteSize)(s).Set(text)
}

// limitFlag is a count, of which zero leaves the default, as in etcd.
type limitFlag[N int | int64] struct{ n *N }

func (p limitFlag[N]) Type() string   { return "number" }
func (p limitFlag[N]) String() string { return strconv.FormatInt(int64(*p.n), 10) }

func (p limitFlag[N]) Set(text string) error {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 {
		return errors.New("give a whole number of at least 1, or 0 for the default")
	}
	*p.n = N(min(n, math.MaxInt))
	return nil
}
