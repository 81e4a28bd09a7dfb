package rendezvous

import (
	"math"
	"unicode/utf8"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Apply enforces these, so changing one changes what an old log means.
const (
	maxPrefixBytes    = 4 << 10
	maxNameBytes      = 256
	maxReasonBytes    = 1 << 10
	maxLastLinesBytes = 4 << 10
	maxNodes          = 1 << 16 // in one run, spares included
	maxRanksPerNode   = 1 << 10
	maxWaitMillis     = 366 * 24 * 60 * 60 * 1000
	maxRuns           = 1 << 16

	keptRuns     = 256 // that have ended
	keptEndings  = 32
	keptFailures = 8
	namedNodes   = 8 // in one message

	// reportMillis is how long the members of an ended round have to report. They then have as long again to join,
	// or to ask the next round to wait.
	reportMillis = 3000
	// regroupMillis is how long the next round waits for a node that has asked, whatever the last call. A node
	// whose ranks are saving asks repeatedly.
	regroupMillis = 60_000

	maxBarrierSize   = 1 << 20
	maxValueBytes    = 1 << 20
	maxArrivalBytes  = 8 << 20
	maxGatherBytes   = 16 << 20
	keptBarriers     = 1 << 14
	keptBarrierBytes = 64 << 20
)

// validate checks whatever does not depend on the table.
func validate(prefix string, cmd *pb.RendezvousCommand) *pb.Error {
	var v validator
	v.size("the prefix", len(prefix), maxPrefixBytes)
	switch cmd := cmd.GetCommand().(type) {
	case *pb.RendezvousCommand_Join:
		v.join(cmd.Join)
	case *pb.RendezvousCommand_Report:
		v.report(cmd.Report)
	case *pb.RendezvousCommand_Arrive:
		v.arrival(cmd.Arrive)
	}
	return v.failure
}

// validator keeps the first failure.
type validator struct{ failure *pb.Error }

func (v *validator) require(ok bool, format string, args ...any) {
	if !ok && v.failure == nil {
		v.failure = pb.Errorf(pb.Code_CODE_INVALID, format, args...)
	}
}

func (v *validator) size(what string, size, limit int) {
	if size > limit && v.failure == nil {
		v.failure = pb.Errorf(pb.Code_CODE_TOO_LARGE, "%s is %d bytes, over the limit of %d", what, size, limit)
	}
}

func (v *validator) text(what, text string, limit int) {
	v.size(what, len(text), limit)
	v.require(utf8.ValidString(text), "%s is not valid UTF-8", what)
}

func (v *validator) name(what, name string) {
	v.require(name != "", "%s is empty", what)
	v.text(what, name, maxNameBytes)
}

func (v *validator) within(what string, n, least, most int64) {
	if n < least || n > most {
		v.require(false, "%s is %d, but must be from %d to %d", what, n, least, most)
	}
}

func (v *validator) join(join *pb.JoinRun) {
	v.name("the run id", join.GetId())
	v.text("the reason for sitting out", join.GetUnfit(), maxReasonBytes)

	s := join.GetSettings()
	v.within("the least number of nodes", int64(s.GetMinNodes()), 1, maxNodes)
	v.within("the greatest number of nodes", int64(s.GetMaxNodes()), int64(s.GetMinNodes()), maxNodes)
	v.require(roundDown(s, s.GetMaxNodes()) >= s.GetMinNodes(),
		"no multiple of %d lies between %d and %d nodes", s.GetNodeMultiple(), s.GetMinNodes(), s.GetMaxNodes())
	v.within("the last call, in ms,", s.GetLastCallMs(), 0, maxWaitMillis)
	v.within("the join timeout, in ms,", s.GetJoinTimeoutMs(), 1, maxWaitMillis)

	offer := join.GetOffer()
	v.name("the host", offer.GetHost())
	v.text("the address", offer.GetAddress(), maxNameBytes)
	v.within("the port", int64(offer.GetPort()), 0, math.MaxUint16)
	v.within("the number of ranks on the node", int64(offer.GetRanks()), 1, maxRanksPerNode)
}

func (v *validator) report(report *pb.ReportRound) {
	v.within("the number of failures", int64(len(report.GetFailures())), 0, maxRanksPerNode)
	v.require(!report.GetSucceeded() || len(report.GetFailures()) == 0, "a report of success lists failures")
	for _, f := range report.GetFailures() {
		v.within("the kind of failure", int64(f.GetKind()), 0, int64(pb.RankFailure_KIND_FROZEN))
		v.text("a failure's description", f.GetWhat(), maxReasonBytes)
		v.text("a failure's output", f.GetLastLines(), maxLastLinesBytes)
	}
}

func (v *validator) arrival(a *pb.ArriveAtBarrier) {
	v.name("the barrier's name", a.GetName())
	v.text("the host", a.GetHost(), maxNameBytes)
	v.within("the barrier's size", int64(a.GetSize()), 1, maxBarrierSize)
	v.within("the number of arriving ranks", int64(len(a.GetRanks())), 1, int64(a.GetSize()))
	v.require(len(a.GetValues()) == 0 || len(a.GetValues()) == len(a.GetRanks()),
		"there are %d values for %d ranks", len(a.GetValues()), len(a.GetRanks()))
	if v.failure != nil {
		return
	}
	seen := make(map[uint32]bool, len(a.GetRanks()))
	for _, rank := range a.GetRanks() {
		v.within("the rank", int64(rank), 0, int64(a.GetSize())-1)
		if seen[rank] {
			v.require(false, "rank %d is listed twice", rank)
		}
		seen[rank] = true
	}
	for _, value := range a.GetValues() {
		v.size("a rank's value", len(value), maxValueBytes)
	}
	v.size("the sum of the values", valueBytes(a), maxArrivalBytes)
}
