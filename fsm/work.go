package fsm

import (
	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/fsm/internal/keyspace"
	"github.com/muster/muster/fsm/internal/txn"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A small request can scan the whole store, and every other call waits while Apply runs. So work, in the units of
// txn.Estimate, has two budgets. A transaction that exceeds the per-transaction budget is rejected. Once an entry has
// used up the per-entry budget, its remaining requests that need work are answered BUSY. That uses no sequence number,
// and the sender retries.
//
// Apply enforces these limits from version 2, so changing one changes how old logs replay.
const (
	// EntryWork is the per-entry budget.
	EntryWork = 1 << 21
	// A transaction may use txnWork in addition to its costliest step, plus enough to sort and return every key.
	txnWork       = 1 << 21
	txnWorkPerKey = 2 * (1 + txn.KeyWork)
	// Work up to smallWork is not counted. It takes no longer than replicating the request does.
	smallWork = 256
	// A read runs on a frozen view and blocks no other call, so its budget is readWorkFactor times larger.
	readWorkFactor = 32
	// refusedJobWork is the cost of finding that a job fits no node.
	refusedJobWork = 4 * checks.MaxNodes
)

var errEntryBusy = pb.Errorf(pb.Code_CODE_BUSY, "requests that scan many keys are taking turns")

// workBudget counts one entry's work. A nil budget, as at version 1 and outside Apply, is unlimited.
type workBudget struct{ spent int64 }

func (b *workBudget) usedUp() bool { return b != nil && b.spent >= EntryWork }

// admit returns BUSY if the budget is used up and the work is large enough to count.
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

func (b *workBudget) take(work int64) *pb.Error {
	err := b.admit(work)
	if err == nil {
		b.spend(work)
	}
	return err
}

// estimateWork rejects a transaction that needs more than factor times the per-transaction budget.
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

// takeTxnWork charges a transaction to the entry's budget. It returns the extra work that a rollback would cost.
func (s *state) takeTxnWork(req *pb.Request) (rollbackWork int64, err *pb.Error) {
	if s.work == nil {
		return 0, nil
	}
	if s.work.usedUp() {
		// Stop estimating at smallWork, because a full estimate is itself expensive.
		estimate := txn.EstimateWork(&s.keys.View, keyrange.ScopeOf(req.GetPrefix()), req.GetTxn(), smallWork)
		return 0, s.work.admit(estimate.Total + estimate.RollbackWork)
	}
	estimate, err := estimateWork(&s.keys.View, req, 1)
	if err != nil {
		s.work.spend(EntryWork) // estimating may itself have cost this much
		return 0, err
	}
	s.work.spend(estimate.Total)
	return estimate.RollbackWork, nil
}

// compactionWork is the cost of copying the history that a compaction keeps.
func compactionWork(history History) int64 { return int64(len(history.From(0))) }
