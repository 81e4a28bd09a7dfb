package server

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/fsm"
	pb "github.com/muster/muster/proto/muster/v1"
)

// jobMetrics is one collector, so that a scrape walks the jobs once.
type jobMetrics struct {
	machine           *fsm.Machine
	passes            prometheus.Histogram
	jobs, nodes, gpus *prometheus.Desc
}

func newJobMetrics(machine *fsm.Machine) *jobMetrics {
	byState := []string{"state"}
	return &jobMetrics{
		machine: machine,
		passes: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "muster_scheduler_pass_seconds", Help: "How long this member took to plan, while it led.",
			Buckets: prometheus.ExponentialBuckets(0.0001, 2, 15),
		}),
		jobs:  prometheus.NewDesc("muster_jobs", "Jobs that the cluster keeps.", byState, nil),
		nodes: prometheus.NewDesc("muster_nodes", "Nodes that agents have registered.", byState, nil),
		gpus:  prometheus.NewDesc("muster_gpus", "The GPUs of all nodes.", byState, nil),
	}
}

func (m *jobMetrics) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(m, out) }

func (m *jobMetrics) Collect(out chan<- prometheus.Metric) {
	m.passes.Collect(out)
	gauge := func(desc *prometheus.Desc, state string, value int) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), state)
	}
	jobs, uses := m.machine.JobTally()
	for state := pb.JobState_JOB_STATE_QUEUED; state <= pb.JobState_JOB_STATE_TIMED_OUT; state++ {
		gauge(m.jobs, state.Word(), jobs[state])
	}
	nodes, gpus := map[string]int{"up": 0, "draining": 0, "lost": 0}, map[string]int{"used": 0, "free": 0, "unavailable": 0}
	for _, use := range uses {
		state, idle := use.GetNode().Word(), "unavailable"
		if nodes[state]++; state == "up" {
			idle = "free"
		}
		gpus[idle] += int(use.GetFreeGpus())
		gpus["used"] += int(use.GetNode().GetSpec().GetGpus() - use.GetFreeGpus())
	}
	for state, n := range nodes {
		gauge(m.nodes, state, n)
	}
	for state, n := range gpus {
		gauge(m.gpus, state, n)
	}
}
