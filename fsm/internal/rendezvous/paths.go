package rendezvous

import (
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Runs and barriers are not keys, but each maps to a key range, which access control checks.

// RunKeys is the range that holds the keys of all a run's rounds.
func RunKeys(prefix, id string) keyrange.Range { return keyrange.Scope(pathOf(prefix, id) + "/").All() }

// BarrierKey is the key that a barrier maps to.
func BarrierKey(prefix, name string) keyrange.Range {
	return keyrange.Range{Start: pathOf(prefix, name), Single: true}
}

// KeysOfRef is RunKeys for a node's run, if that is known.
func (t *Table) KeysOfRef(ref *pb.NodeRef) (keyrange.Range, bool) {
	return t.runs[tokenOf(ref.GetRun())].keys()
}

// KeysOfLease returns the ranges of the pending barriers at which a lease holds an arrival,
// and of the run in which it holds a node.
func (t *Table) KeysOfLease(id int64) (held []keyrange.Range) {
	for _, b := range sortBarriers(t.barriers.byLease[id]) {
		held = append(held, keyrange.Range{Start: string(b.Path), Single: true})
	}
	if n := t.leases[id]; n != nil {
		held = append(held, RunKeys(string(n.run.Prefix), n.run.Id))
	}
	return held
}

// KeysOfFence is RunKeys for a round's run, if that is known.
func (t *Table) KeysOfFence(fence *pb.Token) (keyrange.Range, bool) {
	return t.rounds[tokenOf(fence)].keys()
}

// PrefixOfRound is where a live round's keys are.
func (t *Table) PrefixOfRound(fence *pb.Token) (prefix string, live bool) {
	if t.CheckFence(fence) != nil {
		return "", false
	}
	return t.rounds[tokenOf(fence)].roundPrefix(), true
}

func (r *run) roundPrefix() string { return keyrange.Join(string(r.Prefix), r.Round.GetNamespace()) }

func (r *run) keys() (keyrange.Range, bool) {
	if r == nil {
		return keyrange.Range{}, false
	}
	return RunKeys(string(r.Prefix), r.Id), true
}
