package rendezvous

import (
	"maps"
	"slices"

	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	restoredText = "the cluster was restored to an earlier state"
	// lostEpochs is more epochs than a run can have had since the restored state.
	lostEpochs = 1 << 32
)

// AbandonAll ends every run and drops every pending barrier after a restore. Their nodes may have seen later state,
// and cannot go back.
func (t *Table) AbandonAll() {
	for _, key := range slices.SortedFunc(maps.Keys(t.runs), token.compare) {
		r := t.runs[key]
		if r.State == running {
			t.endRound(r, &pb.RoundEnding{Cause: pb.RoundEnding_CAUSE_RESTORED})
		}
		t.closeKeptStore(r)
		if !r.over() {
			t.finish(r, abandoned, restoredText)
		}
		r.Epoch += lostEpochs
		t.host.Wake(runTopic(r))
		t.index(r)
	}
	for t.barriers.pending.Len() > 0 {
		t.forgetBarrier(t.barriers.pending.Front().Value.(*barrier))
	}
}
