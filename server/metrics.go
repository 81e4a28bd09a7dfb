package server

import (
	"errors"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/request"
)

// Where etcd has a metric of the same meaning it lends its name, so that
// dashboards and alerts carry over.
type metrics struct {
	leaderChanges, proposalsFailed, snapshots prometheus.Counter
	snapshotsFailed, snapshotsLoaded          prometheus.Counter
	syncSeconds, snapshotSeconds              prometheus.Histogram
	calls                                     *metering.Meter

	backups     prometheus.Counter
	stateChecks *prometheus.CounterVec
}

func newMetrics(logger hclog.Logger) *metrics {
	histogram := func(name, help string, buckets []float64) prometheus.Histogram {
		return prometheus.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets})
	}
	counter := func(name, help string) prometheus.Counter {
		return prometheus.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	m := &metrics{
		leaderChanges:   counter("etcd_server_leader_changes_seen_total", "Leaders that this member has seen take office."),
		proposalsFailed: counter("etcd_server_proposals_failed_total", "Commands that the leader did not confirm and that had to be sent again."),
		snapshots:       counter("muster_snapshots_saved_total", "Snapshots that this member has saved."),
		snapshotsFailed: counter("muster_snapshots_failed_total", "Snapshots that this member could not save."),
		snapshotsLoaded: counter("muster_snapshots_loaded_total", "Snapshots that this member has loaded, from its disk or from the leader."),
		syncSeconds:     histogram("etcd_disk_wal_fsync_duration_seconds", "How long appends to the log took, with their sync.", metering.LatencyBuckets),
		snapshotSeconds: histogram("muster_snapshot_duration_seconds", "How long snapshots took to save.", prometheus.ExponentialBuckets(0.01, 4, 8)),
		calls:           metering.NewMeter(logger),
		backups:         counter("muster_backups_served_total", "Backups that this member has sent to their end."),
		stateChecks: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "muster_state_checks_total", Help: "Comparisons of the members' states that this member has led, by result.",
		}, []string{"result"}),
	}
	for _, result := range []string{"equal", "different", "incomplete"} {
		m.stateChecks.WithLabelValues(result)
	}
	return m
}

func (m *metrics) appended(took time.Duration) { m.syncSeconds.Observe(took.Seconds()) }

func (m *metrics) readEnded(began metering.Moment) {
	m.calls.Observe(request.Read, metering.Now()-began, nil)
}

// lag is how many entries are known to be committed and are not yet applied here.
func (s *Server) lag() int64 {
	committed := max(s.raft.CommitIndex(), s.transport.AnnouncedCommit())
	return max(int64(committed)-int64(s.machine.Position().Index), 0)
}

func (s *Server) registerMetrics() error {
	registry := s.config.Metrics
	if registry == nil {
		return nil
	}
	var err error
	register := func(collectors ...prometheus.Collector) {
		for _, collector := range collectors {
			err = errors.Join(err, registry.Register(collector))
		}
	}
	gauge := func(name, help string, value func() int64) { register(metering.Gauge(name, help, value)) }
	flag := func(name, help string, holds func() bool) { register(metering.Flag(name, help, holds)) }
	m := s.metrics
	register(m.leaderChanges, m.proposalsFailed, m.snapshots, m.snapshotsFailed, m.snapshotsLoaded, m.syncSeconds, m.snapshotSeconds, m.calls, stateMetrics{s})
	register(s.jobMetrics, m.backups, m.stateChecks)
	err = errors.Join(err, s.registerAlarmMetrics(registry))
	state := s.machine.Status
	flag("etcd_server_has_leader", "Whether this member knows of a leader.", func() bool { return s.epoch.Load().leader != 0 })
	flag("etcd_server_is_leader", "Whether this member is the leader.", func() bool { return s.epoch.Load().office != nil })
	flag("muster_healthy", "Whether this member can serve.", func() bool { return s.trouble() == "" })
	gauge("etcd_server_proposals_pending", "Commands of this member's callers that await an answer.",
		func() int64 { commands, _ := s.proposals.backlog(); return int64(commands) })
	gauge("etcd_server_proposals_committed_total", "The index of the last committed entry.", func() int64 { return int64(s.raft.CommitIndex()) })
	gauge("etcd_server_proposals_applied_total", "The index of the last applied entry.", func() int64 { return int64(state().GetAppliedIndex()) })
	gauge("etcd_mvcc_db_total_size_in_bytes", "The size of the store, as the quota counts it.", func() int64 { return state().GetUsedBytes() })
	gauge("etcd_server_quota_backend_bytes", "The quota in force; zero if there is none.", func() int64 { return s.limiter.quota(state()) })
	gauge("muster_lag_entries", "Entries known to be committed that this member has yet to apply.", s.lag)
	gauge("muster_leases_limit", "The value of --max-leases.", func() int64 { return s.config.Limits.Leases })
	gauge("muster_watchers_limit", "The value of --max-watchers.", func() int64 { return int64(s.config.Limits.Watchers) })
	gauge("muster_waits_limit", "The value of --max-waiters.", func() int64 { return int64(s.config.Limits.Waiters) })
	gauge("muster_snapshot_bytes", "The size of the last snapshot that this member saved.", func() int64 { return int64(s.snapshots.lastSize.Load()) })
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
