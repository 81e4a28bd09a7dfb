package server

import (
	"cmp"
	"context"
	"fmt"
	"runtime"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/memlimit"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/watch"
)

// Limits bound what callers can make a member hold. Zero stands for the default.
type Limits struct {
	// Memory is the process's limit. Without one the member sheds no load.
	Memory *memlimit.Limit
	// QuotaBytes bounds the store, unless it is negative, and Leases its leases.
	// The leader's values count.
	QuotaBytes, Leases int64
	// Watchers and Waiters bound the watches open and the calls parked on this member.
	Watchers, Waiters int
}

// DefaultLimits has the defaults that do not depend on Memory.
var DefaultLimits = Limits{
	Leases: 1 << 22, Watchers: watch.DefaultLimits.Watchers, Waiters: watch.DefaultLimits.Parked,
}

// SafeQuota is the largest store that fits in a memory limit. A member holds the store twice while it
// loads the leader's snapshot, and at worst twice while it saves its own.
func SafeQuota(memory *memlimit.Limit) int64 { return memory.Bytes() / 4 }

func (l Limits) withDefaults() Limits {
	const etcdQuota = 2 << 30
	l.QuotaBytes = cmp.Or(l.QuotaBytes, min(etcdQuota, SafeQuota(l.Memory)))
	l.Leases = cmp.Or(l.Leases, DefaultLimits.Leases)
	l.Watchers = cmp.Or(l.Watchers, DefaultLimits.Watchers)
	l.Waiters = cmp.Or(l.Waiters, DefaultLimits.Waiters)
	return l
}

// quota is zero if there is none, as entries have it.
func (l Limits) quota() int64 { return max(l.QuotaBytes, 0) }

func (l Limits) forHub() watch.Limits {
	return watch.Limits{Watchers: l.Watchers, Parked: l.Waiters, Memory: l.Memory}
}

// limiter applies a member's Limits to its callers.
type limiter struct {
	metering.Shedder
	limits       Limits
	machine      *fsm.Machine
	replyBacklog func(context.Context) (await func())
	// scans is weighted by the memory of the results that are being built. The largest run one at a time.
	scans     *semaphore.Weighted
	scanBytes int64
}

func newLimiter(config Config, machine *fsm.Machine) *limiter {
	l := &limiter{limits: config.Limits, machine: machine, replyBacklog: config.ReplyBacklog}
	l.Memory = config.Limits.Memory
	l.scanBytes = request.MaxReplyBytes(l.Memory.Bytes()) / 4
	l.scans = semaphore.NewWeighted(l.scanBytes)
	return l
}

// quota is the one in force. A snapshot does not hold it, so until the next entry
// this member's own stands in for the leader's.
func (l *limiter) quota(status *pb.Status) int64 {
	if !l.machine.KnowsLimits() {
		return l.limits.quota()
	}
	return status.GetQuotaBytes()
}

// spaceAlarms has NOSPACE while the store is full. It is not stored, so nobody has to clear it.
func (l *limiter) spaceAlarms(member uint64) []*pb.Alarm {
	status := l.machine.Status()
	var detail string
	switch quota := l.quota(status); {
	case quota > 0 && status.GetUsedBytes() >= quota:
		detail = fmt.Sprintf("the store holds %s and its quota is %s; delete keys, or raise --quota-backend-bytes, "+
			"which by default follows --memory-limit",
			humanize.IBytes(uint64(status.GetUsedBytes())), humanize.IBytes(uint64(quota)))
	case l.Memory.Lasting(memlimit.Critical):
		detail = l.outOfMemory().GetMessage()
	default:
		return nil
	}
	return []*pb.Alarm{{Kind: pb.Alarm_KIND_NOSPACE, MemberId: member, Detail: detail}}
}

func (l *limiter) outOfMemory() *pb.Error {
	return pb.Errorf(pb.Code_CODE_NO_SPACE, "the member is full: what it holds has come too near its %v; "+
		"delete keys, or give it more memory", l.Memory)
}

// admitWrite has a write sent again during a burst. If memory stays critical, it refuses the write for good,
// so that the caller learns why, and the deletes behind it in its session can go on.
func (l *limiter) admitWrite(req *pb.Request) *pb.Error {
	err := l.AdmitWrite(req)
	if err != nil && l.Memory.Lasting(memlimit.Critical) {
		return l.outOfMemory()
	}
	return err
}

const (
	// scansPerCore lets a few short scans pass a long one. More would only take memory.
	scansPerCore = 4
	// pageKeys is the size of a scan that is served however short memory is.
	pageKeys = 1 << 14
)

// read answers from the machine. It returns neither response nor error if ctx or limit ends first.
func (l *limiter) read(ctx, limit context.Context, req *pb.Request) (*pb.Response, *pb.Error) {
	most := request.MaxReplyBytes(l.Memory.Bytes())
	if request.Scans(req) {
		keys := l.keysToReturn(req)
		size := keys * request.ReplyKeyBytes
		if size > most {
			return nil, request.ReplyTooLarge(most)
		}
		weight := min(max(size, l.scanBytes/int64(scansPerCore*runtime.GOMAXPROCS(0))), l.scanBytes)
		if ok, err := l.awaitScanTurn(ctx, limit, weight, keys > pageKeys); !ok {
			return nil, err
		}
		defer l.scans.Release(weight)
		defer l.Memory.Allocated(size)
	}
	response, _, err := l.machine.Read(req)
	if int64(response.GetTxn().SizeVT()) > most {
		return nil, request.ReplyTooLarge(most)
	}
	return response, err
}

// keysToReturn counts the keys in a read's ranges, which takes no scan. It cannot count what a filter leaves.
func (l *limiter) keysToReturn(req *pb.Request) (keys int64) {
	checks.AnyOp(req.GetTxn(), func(op *pb.Op) bool {
		r := op.GetRange()
		filtered := r.GetMinModRevision()|r.GetMaxModRevision()|r.GetMinCreateRevision()|r.GetMaxCreateRevision() != 0
		if len(r.GetEnd()) == 0 || r.GetCountOnly() || filtered {
			return false
		}
		count := ops.Batch(ops.Range(&pb.RangeOp{Key: r.GetKey(), End: r.GetEnd(), CountOnly: true}))
		count.Prefix = req.GetPrefix()
		counted, _, _ := l.machine.Read(count) // the read itself reports any error
		found := ops.First(counted).GetCount()
		keys += min(found, cmp.Or(max(r.GetLimit(), 0), found))
		return false
	})
	return keys
}

// awaitScanTurn reports whether it has taken weight from l.scans. A few bytes ask for a result of any size,
// which must not be built faster than it is sent. A slow reader waits without a turn, and so delays nobody.
func (l *limiter) awaitScanTurn(ctx, limit context.Context, weight int64, large bool) (bool, *pb.Error) {
	done, err := l.AdmitRead()
	if err != nil {
		return false, err
	}
	defer done()
	held, release := wake.Either(ctx, limit)
	defer release()
	for l.scans.Acquire(held, weight) == nil {
		if large && l.Memory.At(memlimit.High) {
			l.scans.Release(weight)
			if !l.Memory.Await(held, memlimit.High) && held.Err() == nil {
				return false, metering.Busy(l.Memory, "large scans")
			}
			continue
		}
		var await func()
		if l.replyBacklog != nil {
			await = l.replyBacklog(held)
		}
		if await == nil {
			return true, nil
		}
		l.scans.Release(weight)
		await()
	}
	return false, nil
}
