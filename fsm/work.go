package fsm

import (
	"github.com/muster/muster/fsm/internal/checks"
	"github.com/muster/muster/fsm/internal/keyspace"
	"github.com/muster/muster/fsm/internal/txn"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A few bytes can ask for a scan of the whole store, and every other call waits while Apply runs. So work has two
// budgets, in the units of txn.Estimate. A transaction that is over its own is refused. Once an entry has used up its
// own, its later requests that need any work are answered BUSY, which uses no sequence number, and come again.
//
// Apply enforces these from version 2, so changing one changes what an old log means.
const (
	// EntryWork is what an entry may spend before it puts requests off.
	EntryWork = 1 << 21
	// A transaction may take txnWork beside its costliest step, and enough to sort and return every key.
	txnWork       = 1 << 21
	txnWorkPerKey = 2 * (1 + txn.KeyWork)
	// smallWork is not counted. It takes no longer than the request's way through the log.
	smallWork = 256
	// A read runs on a frozen view, and holds up nobody. It gets readWorkFactor times as much.
	readWorkFactor = 32
	// refusedJobWork is for finding that a job fits no node.
	refusedJobWork = 4 * checks.MaxNodes
)

var errEntryBusy = pb.Errorf(pb.Code_CODE_BUSY, "requests that scan many keys are taking turns")

// workBudget is an entry's. A nil one, as at version 1 and outside Apply, has no end.
type workBudget struct{ spent int64 }

func (b *workBudget) usedUp() bool { return b != nil && b.spent >= EntryWork }

// admit puts off a request that may need so much work, if the budget is used up.
func (b *workBudget) admit(work int64) *pb.Error {
	if b.usedUp() && work > smallWork {
		return errEntryBusy
	}
	return nil
}

func (b *workBudget) spend(work int64) {
	if b != nil && work > smallWork {
		b.spent += work
	}
}

// take is admit and spend.
func (b *workBudget) take(work int64) *pb.Error {
	err := b.admit(work)
	if err == nil {
		b.spend(work)
	}
	return err
}

// estimateWork refuses a transaction that is over factor times the budget.
func estimateWork(view *keyspace.View, req *pb.Request, factor int64) (txn.Estimate, *pb.Error) {
	limit := factor * (txnWork + txnWorkPerKey*int64(view.Len()))
	estimate := txn.EstimateWork(view, keyrange.ScopeOf(req.GetPrefix()), req.GetTxn(), limit)
	if estimate.Exceeds(limit) {
		return estimate, pb.Errorf(pb.Code_CODE_TOO_LARGE,
			"the transaction's ranges cover too many keys together, and would hold up other calls; "+
				"use fewer or narrower ranges, or several transactions")
	}
	return estimate, nil
}

// takeTxnWork returns the work to spend beyond that if the transaction is rolled back.
func (s *state) takeTxnWork(req *pb.Request) (ifUndone int64, err *pb.Error) {
	if s.work == nil {
		return 0, nil
	}
	if s.work.usedUp() {
		// A full estimate would itself be work.
		estimate := txn.EstimateWork(&s.keys.View, keyrange.ScopeOf(req.GetPrefix()), req.GetTxn(), smallWork)
		return 0, s.work.admit(estimate.Total + estimate.IfUndone)
	}
	estimate, err := estimateWork(&s.keys.View, req, 1)
	if err != nil {
		s.work.spend(EntryWork) // the estimate may have taken as long
		return 0, err
	}
	s.work.spend(estimate.Total)
	return estimate.IfUndone, nil
}

// compactionWork is for copying the history that is kept.
func compactionWork(history History) int64 { return int64(len(history.From(0))) }
