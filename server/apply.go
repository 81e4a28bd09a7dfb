package server

import "io"

// applier is the consensus.StateMachine. It applies the log, and tells the other parts what has changed.
type applier struct{ *Server }

func (a applier) Err() error { return a.health.err() }

func (a applier) Apply(index, term uint64, data []byte) error {
	applied, err := a.machine.Apply(index, term, data)
	if err != nil {
		a.health.fail(permanent(err))
		return err
	}
	a.hub.Applied(applied)
	if applied.StateChecks != nil {
		a.checker.applied(index, applied)
	}
	if applied.AlarmsChanged {
		a.health.reloadAlarms()
	}
	if applied.Published {
		a.directory.reload()
	}
	if applied.VersionRaised {
		a.config.Logger.Info("cluster version raised", "version", a.machine.Version(), "index", index)
	}
	for _, batch := range applied.Batches {
		a.proposals.resolve(batch)
	}
	return nil
}

func (a applier) Reconfigure(index uint64, members []uint64) {
	a.machine.Reconfigure(index, members)
	a.directory.reload()
}

func (a applier) Snapshot() (save func(io.Writer) error) { return a.machine.Snapshot().Save }

func (a applier) Restore(snapshot io.Reader) (index uint64, err error) {
	if err := a.machine.Restore(snapshot); err != nil {
		a.health.fail(err)
		return 0, err
	}
	a.hub.Restored()
	a.health.reloadAlarms()
	a.directory.reload()
	a.proposals.failInFlight("the member skipped ahead by a snapshot")
	return a.machine.Position().Index, nil
}
