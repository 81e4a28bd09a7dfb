package serverflags

import (
	"cmp"
	"errors"
	"math"
	"strconv"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/util/memlimit"
	"github.com/muster/muster/server"
)

func addLimitFlags(flags *pflag.FlagSet, limits *server.Limits) {
	*limits = server.DefaultLimits
	flags.Var(quotaSize{(*byteSize)(&limits.QuotaBytes)}, "quota-backend-bytes",
		"the size at which the store refuses to grow; -1 for none (default: a quarter of --memory-limit, up to 2 GiB)")
	flags.Var(limitFlag[int64]{&limits.Leases}, "max-leases", "the most leases in the cluster")
	flags.Var(limitFlag[int]{&limits.Watchers}, "max-watchers", "the most watches open on this member")
	flags.Var(limitFlag[int]{&limits.Waiters}, "max-waiters", "the most waits parked on this member")
}

// PortLimits is the flags for limits that a proxy has too.
type PortLimits struct {
	limits      clientport.Limits
	memoryBytes byteSize
}

// AddPortLimits adds them.
func AddPortLimits(flags *pflag.FlagSet) *PortLimits {
	p := &PortLimits{limits: clientport.DefaultLimits}
	flags.Var(memorySize{&p.memoryBytes}, "memory-limit",
		"the memory to stay within, by shedding load (default: the cgroup's limit, or the machine's memory)")
	flags.Var(limitFlag[int]{&p.limits.Connections}, "max-connections",
		"the most connections of gRPC and HTTP clients, if memory and the open-file limit allow")
	flags.Var(limitFlag[int]{&p.limits.Streams}, "max-concurrent-streams",
		"the most gRPC calls under way on one connection")
	return p
}

// Enforce holds the process to its memory limit until stop is called.
func (p *PortLimits) Enforce() (limits clientport.Limits, stop func()) {
	limits = p.limits
	limits.Memory = memlimit.New(cmp.Or(int64(p.memoryBytes), memlimit.Available()))
	return limits, limits.Memory.Enforce()
}

// warnOfQuota warns of a quota that does not fit in memory.
func warnOfQuota(logger hclog.Logger, limits server.Limits) {
	if limits.QuotaBytes > server.SafeQuota(limits.Memory) {
		logger.Warn("--quota-backend-bytes is over a quarter of the " + limits.Memory.String() +
			", so the member may refuse writes before the quota is reached")
	}
}

// MinMemoryBytes is the least --memory-limit.
const MinMemoryBytes = 128 << 20

// memorySize is a byteSize that catches a forgotten unit.
type memorySize struct{ *byteSize }

func (s memorySize) Set(text string) error {
	if err := s.byteSize.Set(text); err != nil || *s.byteSize < MinMemoryBytes {
		return errors.New("give a size of at least 128MiB, such as 4GiB")
	}
	return nil
}

// quotaSize is a byteSize that also takes etcd's zero and negative numbers.
type quotaSize struct{ *byteSize }

func (s quotaSize) Set(text string) error {
	if n, err := strconv.ParseInt(text, 10, 64); err == nil && n <= 0 {
		*s.byteSize = byteSize(n)
		return nil
	}
	return s.byteSize.Set(text)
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
