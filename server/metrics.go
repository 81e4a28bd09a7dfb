package server

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

// metrics are those that the parts update. Where etcd has a metric of the same
// meaning, its name is used, so that dashboards and alerts carry over.
type metrics struct {
	calls                    *metering.Meter
	proposalsFailed, backups prometheus.Counter
	syncSeconds, planSeconds prometheus.Histogram
	stateChecks              *prometheus.CounterVec
}

func newMetrics(config *Config) *metrics {
	factory := promauto.With(config.Metrics)
	histogram := func(name, help string, buckets []float64) prometheus.Histogram {
		return factory.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets})
	}
	counter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	m := &metrics{
		calls:           metering.NewMeter(config.Logger),
		proposalsFailed: counter("etcd_server_proposals_failed_total", "Commands that the leader did not confirm."),
		backups:         counter("muster_backups_served_total", "Backups that this member has sent to their end."),
		syncSeconds: histogram("etcd_disk_wal_fsync_duration_seconds",
			"How long appends to the log took, with their sync.", metering.LatencyBuckets),
		planSeconds: histogram("muster_scheduler_pass_seconds",
			"How long this member took to plan, while it led.", prometheus.ExponentialBuckets(0.0001, 2, 15)),
		stateChecks: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "muster_state_checks_total", Help: "Comparisons of the members' states that this member has led.",
		}, []string{"result"}),
	}
	for _, result := range []string{"equal", "different", "incomplete"} {
		m.stateChecks.WithLabelValues(result)
	}
	return m
}

func (m *metrics) readEnded(began metering.Moment) {
	m.calls.Observe(request.Read, metering.Now()-began, nil)
}

// stateMetrics are those that are read from the parts for each scrape.
type stateMetrics struct{ *Server }

// Describe leaves the collector unchecked, so that each metric is named in one place.
func (stateMetrics) Describe(chan<- *prometheus.Desc) {}

func (s stateMetrics) Collect(to chan<- prometheus.Metric) {
	s.collectMember(to)
	collectRuns(to, s.machine)
	collectJobs(to, s.machine)
}

// scrape takes metrics. The label of each is left out, or is a name and a value.
type scrape chan<- prometheus.Metric

func (to scrape) send(kind prometheus.ValueType, name, help string, value int64, label ...string) {
	desc := prometheus.NewDesc(name, help, label[:len(label)/2], nil)
	to <- prometheus.MustNewConstMetric(desc, kind, float64(value), label[len(label)/2:]...)
}

func (to scrape) gauge(name, help string, value int64, label ...string) {
	to.send(prometheus.GaugeValue, name, help, value, label...)
}

func (to scrape) flag(name, help string, holds bool, label ...string) {
	to.gauge(name, help, map[bool]int64{true: 1}[holds], label...)
}

func (s stateMetrics) collectMember(to scrape) {
	status := s.status(s.ctx, &pb.GetStatus{}).GetStatus()
	applied, committed := int64(status.GetAppliedIndex()), int64(status.GetCommitIndex())
	pending, _ := s.proposals.backlog()
	watchers, parked := s.hub.Counts()
	to.flag("etcd_server_has_leader", "Whether this member knows of a leader.", status.GetLeaderId() != 0)
	to.flag("etcd_server_is_leader", "Whether this member is the leader.", status.GetLeaderId() == status.GetMemberId())
	to.flag("muster_healthy", "Whether this member can serve.", status.GetTrouble() == "")
	to.gauge("muster_raft_term", "This member's term.", int64(status.GetTerm()))
	to.gauge("etcd_server_proposals_pending", "Commands of this member that await an answer.", int64(pending))
	to.gauge("etcd_server_proposals_committed_total", "The index of the last committed entry.", committed)
	to.gauge("etcd_server_proposals_applied_total", "The index of the last applied entry.", applied)
	to.gauge("muster_lag_entries", "Entries known to be committed that this member has yet to apply.",
		max(committed, int64(s.node.AnnouncedCommit()), applied)-applied)
	to.gauge("etcd_mvcc_db_total_size_in_bytes", "The store's size, as the quota counts it.", status.GetUsedBytes())
	to.gauge("etcd_server_quota_backend_bytes", "The quota in force; zero if there is none.", status.GetQuotaBytes())
	to.gauge("etcd_debugging_mvcc_keys_total", "Keys in the store.", status.GetKeys())
	to.gauge("etcd_debugging_mvcc_current_revision", "The store's revision.", status.GetRevision())
	to.gauge("etcd_debugging_mvcc_compact_revision", "The oldest readable revision.", status.GetCompactedRevision())
	to.gauge("etcd_debugging_mvcc_watcher_total", "Watches open on this member.", int64(watchers))
	to.gauge("muster_watchers_limit", "The value of --max-watchers.", int64(s.config.Limits.Watchers))
	to.gauge("muster_waits_parked", "Waits parked on this member.", int64(parked))
	to.gauge("muster_waits_limit", "The value of --max-waiters.", int64(s.config.Limits.Waiters))
	to.gauge("muster_leases", "Live leases.", status.GetLeases())
	to.gauge("muster_leases_limit", "The value of --max-leases.", s.config.Limits.Leases)
	to.gauge("muster_history_bytes", "The size of history.", status.GetHistoryBytes())
	to.gauge("muster_sessions", "Open sessions.", status.GetSessions())
	to.gauge("muster_cluster_version", "The version that all members work by.", int64(s.machine.Version()))
	to.gauge("muster_cluster_version_supported", "The highest version that this member supports.", fsm.MaxVersion)
	for _, kind := range []pb.Alarm_Kind{pb.Alarm_KIND_NOSPACE, pb.Alarm_KIND_CORRUPT} {
		raised := slices.ContainsFunc(status.GetAlarms(), func(a *pb.Alarm) bool { return a.GetKind() == kind })
		to.flag("muster_alarm", "Whether this kind of alarm is on.", raised, "kind", metering.Label(kind, "KIND_"))
	}
	for _, member := range status.GetMembers() {
		if member.GetId() != status.GetMemberId() {
			// A member that has been added may have no name until it has started.
			name := strings.ToValidUTF8(cmp.Or(member.GetName(), fmt.Sprintf("%x", member.GetId())), "?")
			to.flag("muster_peer_reachable", "Whether a peer answered just now.", member.GetReachable(), "peer", name)
		}
	}
}

func collectRuns(to scrape, machine *fsm.Machine) {
	tally := machine.Tally()
	for number := range pb.RunState_name {
		if state := pb.RunState(number); state != 0 {
			to.gauge("muster_runs", "Runs that the cluster knows, in each state.",
				int64(tally.Runs[state]), "state", metering.Label(state, "RUN_STATE_"))
		}
	}
	for number := range pb.RoundEnding_Cause_name {
		if cause := pb.RoundEnding_Cause(number); cause != 0 {
			to.send(prometheus.CounterValue, "muster_rounds_ended_total", "Rounds that have ended, by cause.",
				int64(tally.RoundsEnded[cause]), "cause", metering.Label(cause, "CAUSE_"))
		}
	}
	to.gauge("muster_run_nodes", "Nodes that are in a run, under a live lease.", int64(tally.RunNodes))
	to.send(prometheus.CounterValue, "etcd_debugging_server_lease_expired_total", "Leases that have run out.",
		int64(tally.LeasesExpired))
}

func collectJobs(to scrape, machine *fsm.Machine) {
	jobs, uses := machine.JobTally()
	for state := pb.JobState_JOB_STATE_QUEUED; state <= pb.JobState_JOB_STATE_TIMED_OUT; state++ {
		to.gauge("muster_jobs", "Jobs that the cluster keeps.", int64(jobs[state]), "state", state.Word())
	}
	nodes := map[string]int64{"up": 0, "draining": 0, "lost": 0}
	gpus := map[string]int64{"used": 0, "free": 0, "unavailable": 0}
	for _, use := range uses {
		state, idle := use.GetNode().Word(), "unavailable"
		if nodes[state]++; state == "up" {
			idle = "free"
		}
		gpus[idle] += int64(use.GetFreeGpus())
		gpus["used"] += int64(use.GetNode().GetSpec().GetGpus() - use.GetFreeGpus())
	}
	for state, n := range nodes {
		to.gauge("muster_nodes", "Nodes that agents have registered.", n, "state", state)
	}
	for state, n := range gpus {
		to.gauge("muster_gpus", "The GPUs of all nodes.", n, "state", state)
	}
}
