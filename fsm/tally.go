package fsm

import pb "github.com/muster/muster/proto/muster/v1"

// Tally holds metrics that Status lacks. Its event counters are not replicated, and reset when a snapshot is loaded.
type Tally struct {
	Runs          map[pb.RunState]int
	RunNodes      int
	RoundsEnded   map[pb.RoundEnding_Cause]int
	LeasesExpired int
}

func (m *Machine) Tally() Tally {
	m.mu.RLock()
	defer m.mu.RUnlock()
	tally := Tally{LeasesExpired: m.state.leasesExpired}
	tally.Runs, tally.RunNodes, tally.RoundsEnded = m.state.rendezvous.Tally()
	return tally
}
