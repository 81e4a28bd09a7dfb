package rendezvous

import (
	"maps"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Apply enforces these, so changing one changes what an old log means.
const (
	runCost  = 8 << 10
	nodeCost = 1 << 10
)

// Size is what the runs count for against the quota. Those that are kept only to
// be looked at count for nothing, since nobody can delete them.
func (t *Table) Size() int64 {
	return int64(len(t.runs)-t.retired.Len())*runCost + int64(len(t.leases))*nodeCost
}

// Tally counts the runs in each state, their live nodes, and the rounds that have ended.
func (t *Table) Tally() (runs map[pb.RunState]int, nodes int, ended map[pb.RoundEnding_Cause]int) {
	runs = map[pb.RunState]int{}
	for _, r := range t.runs {
		runs[r.State]++
	}
	return runs, len(t.leases), maps.Clone(t.roundsEnded)
}
