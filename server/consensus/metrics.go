package consensus

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	leaderChanges, snapshotsSaved, snapshotsFailed, snapshotsLoaded prometheus.Counter
	snapshotSeconds                                                 prometheus.Histogram
	snapshotBytes                                                   prometheus.Gauge
}

func newMetrics(registry prometheus.Registerer) metrics {
	factory := promauto.With(registry)
	counter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	return metrics{
		leaderChanges:   counter("etcd_server_leader_changes_seen_total", "New leaders that this member has seen."),
		snapshotsSaved:  counter("muster_snapshots_saved_total", "Snapshots that this member has saved."),
		snapshotsFailed: counter("muster_snapshots_failed_total", "Snapshots that this member could not save."),
		snapshotsLoaded: counter("muster_snapshots_loaded_total", "Snapshots loaded from disk or from the leader."),
		snapshotSeconds: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "muster_snapshot_duration_seconds", Help: "How long snapshots took to save.",
			Buckets: prometheus.ExponentialBuckets(0.01, 4, 8),
		}),
		snapshotBytes: factory.NewGauge(prometheus.GaugeOpts{
			Name: "muster_snapshot_bytes", Help: "The size of the last snapshot that this member saved.",
		}),
	}
}
