package fsm

import pb "github.com/muster/muster/proto/muster/v1"

// Tally is what a monitor wants to know beyond Status. Its counts of events are
// no part of the state: they begin again when a snapshot is loaded.
type Tally struct {
	Runs          map[pb.RunState]int
	RunNodes      int
	RoundsEnded   map[pb.RoundEnding_Cause]int
	LeasesExpired int
}

// Tally takes time in proportion to the number of runs.
func (m *Machine) Tally() Tally {
	m.mu.RLock()
	defer m.mu.RUnlock()
	tally := Tally{LeasesExpired: m.state.leasesExpired}
	tally.Runs, tally.RunNodes, tally.RoundsEnded = m.state.rendezvous.Tally()
	return tally
}
