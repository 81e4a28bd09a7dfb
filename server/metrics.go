package server

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"
)

// Where etcd has a metric of the same meaning it lends its name, so that
// dashboards and alerts carry over.
type metrics struct {
	leaderChanges, proposalsFailed, snapshots prometheus.Counter

	backups     prometheus.Counter
	stateChecks *prometheus.CounterVec
}

func newMetrics() *metrics {
	counter := func(name, help string) prometheus.Counter {
		return prometheus.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	return &metrics{
		leaderChanges:   counter("etcd_server_leader_changes_seen_total", "Leaders that this member has seen take office."),
		proposalsFailed: counter("etcd_server_proposals_failed_total", "Commands that the leader did not confirm and that had to be sent again."),
		snapshots:       counter("muster_snapshots_saved_total", "Snapshots that this member has saved."),
		backups:         counter("muster_backups_served_total", "Backups that this member has sent to their end."),
		stateChecks: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "muster_state_checks_total", Help: "Comparisons of the members' states that this member has led, by result.",
		}, []string{"result"}),
	}
}

func (s *Server) registerMetrics() error {
	registry := s.config.Metrics
	if registry == nil {
		return nil
	}
	err := errors.Join(
		registry.Register(s.jobMetrics),
		registry.Register(s.metrics.backups), registry.Register(s.metrics.stateChecks), s.registerAlarmMetrics(registry),
		registry.Register(s.metrics.leaderChanges), registry.Register(s.metrics.proposalsFailed), registry.Register(s.metrics.snapshots),
	)
	gauge := func(name, help string, value func() int64) {
		collector := prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
		err = errors.Join(err, registry.Register(collector))
	}
	flag := func(name, help string, holds func() bool) {
		gauge(name, help, func() int64 {
			if holds() {
				return 1
			}
			return 0
		})
	}
	state := s.machine.Status
	flag("etcd_server_has_leader", "Whether this member knows of a leader.", func() bool { return s.epoch.Load().leader != 0 })
	flag("etcd_server_is_leader", "Whether this member is the leader.", func() bool { return s.epoch.Load().office != nil })
	flag("muster_healthy", "Whether this member can serve.", func() bool { return s.trouble() == "" })
	gauge("etcd_server_proposals_pending", "Commands of this member's callers that await an answer.",
		func() int64 { commands, _ := s.proposals.backlog(); return int64(commands) })
	gauge("etcd_server_proposals_committed_total", "The index of the last committed entry.", func() int64 { return int64(s.raft.CommitIndex()) })
	gauge("etcd_server_proposals_applied_total", "The index of the last applied entry.", func() int64 { return int64(state().GetAppliedIndex()) })
	gauge("etcd_mvcc_db_total_size_in_bytes", "The size of the keys, values, queues and history.",
		func() int64 { status := state(); return status.GetDataBytes() + status.GetHistoryBytes() })
	gauge("etcd_debugging_mvcc_keys_total", "Keys in the store.", func() int64 { return state().GetKeys() })
	gauge("etcd_debugging_mvcc_current_revision", "The store's revision.", func() int64 { return state().GetRevision() })
	gauge("etcd_debugging_mvcc_compact_revision", "The oldest revision that can be read.", func() int64 { return state().GetCompactedRevision() })
	gauge("etcd_debugging_mvcc_watcher_total", "Watches open on this member.", func() int64 { watchers, _ := s.hub.Counts(); return int64(watchers) })
	gauge("muster_waits_parked", "Waits parked on this member.", func() int64 { _, parked := s.hub.Counts(); return int64(parked) })
	gauge("muster_history_bytes", "The size of history.", func() int64 { return state().GetHistoryBytes() })
	gauge("muster_leases", "Live leases.", func() int64 { return state().GetLeases() })
	gauge("muster_sessions", "Open sessions.", func() int64 { return state().GetSessions() })
	gauge("muster_raft_term", "This member's term.", func() int64 { return int64(s.raft.CurrentTerm()) })
	return err
}
