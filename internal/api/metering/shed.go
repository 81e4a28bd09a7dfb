// Package metering measures the calls that a member or a proxy serves, and decides which to
// refuse while memory is short. Nothing here allocates or locks for a call that succeeds.
package metering

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/internal/util/memlimit"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// maxCriticalReads is how many reads may be pending while memory is critical.
	// Some always may, so that an operator can find out what to delete.
	maxCriticalReads = 256
	// While memory is high, one write of largeWriteBytes or more is admitted in each largeWriteInterval.
	// That level can last, and a write that was shed throughout would hold up the deletes behind it in its session.
	largeWriteBytes    = 64 << 10
	largeWriteInterval = 100 * time.Millisecond
)

// Shedder refuses calls before they have had any effect. It never refuses one
// that keeps a lease alive or that frees memory. Without Memory it refuses none.
type Shedder struct {
	Memory *memlimit.Limit
	reads  atomic.Int64
	// nextLargeWrite is a Moment.
	nextLargeWrite atomic.Int64
}

// Busy is the refusal of something that may be sent again. what is a plural, such as "waits".
func Busy(memory *memlimit.Limit, what string) *pb.Error {
	return pb.Errorf(pb.Code_CODE_BUSY, "the server is near its %v, and takes no more %s for now", memory, what)
}

// AdmitWrite refuses a write that adds data while memory is short. Large ones go first.
func (s *Shedder) AdmitWrite(req *pb.Request) *pb.Error {
	if s.Memory.At(memlimit.High) && addsData(req) &&
		(s.Memory.At(memlimit.Critical) || (req.SizeVT() >= largeWriteBytes && !s.admitLargeWrite())) {
		return Busy(s.Memory, "writes that add data")
	}
	return nil
}

func (s *Shedder) admitLargeWrite() bool {
	now, next := int64(Now()), s.nextLargeWrite.Load()
	return now >= next && s.nextLargeWrite.CompareAndSwap(next, now+int64(largeWriteInterval))
}

// addsData leaves out joins: a running job's nodes send one for each round, and the quota bounds the new nodes.
func addsData(req *pb.Request) bool {
	return req.GetLeaseGrant() != nil || req.GetImport().GetChunk() != nil || req.GetJobCommand().GetSubmit() != nil ||
		req.GetRendezvousCommand().GetArrive() != nil ||
		checks.AnyOp(req.GetTxn(), func(op *pb.Op) bool {
			_, adds := checks.AddedKey(op)
			return adds
		})
}

// AdmitRead bounds the pending reads while memory is critical. Unless it fails, call done when the read ends.
func (s *Shedder) AdmitRead() (done func(), err *pb.Error) {
	if !s.Memory.At(memlimit.Critical) {
		return func() {}, nil
	}
	if s.reads.Add(1) > maxCriticalReads {
		s.reads.Add(-1)
		return nil, Busy(s.Memory, "reads")
	}
	return func() { s.reads.Add(-1) }, nil
}

// AdmitWatch waits out a burst before it refuses, since clients do not open a refused watch again.
func (s *Shedder) AdmitWatch(ctx context.Context) *pb.Error {
	if s.Memory.Await(ctx, memlimit.High) || ctx.Err() != nil {
		return nil
	}
	return pb.Errorf(pb.Code_CODE_TOO_MANY, "the server is near its %v, and takes no more watches", s.Memory)
}
