package server

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/metering"
	pb "github.com/muster/muster/proto/muster/v1"
)

var (
	runsMetric    = prometheus.NewDesc("muster_runs", "Runs that the cluster knows, in each state.", []string{"state"}, nil)
	nodesMetric   = prometheus.NewDesc("muster_run_nodes", "Nodes that are in a run, under a live lease.", nil, nil)
	roundsMetric  = prometheus.NewDesc("muster_rounds_ended_total", "Rounds that have ended, by cause.", []string{"cause"}, nil)
	expiredMetric = prometheus.NewDesc("etcd_debugging_server_lease_expired_total", "Leases that have run out.", nil, nil)
	versionMetric = prometheus.NewDesc("muster_cluster_version", "The version that all members work by.", nil, nil)
	highestMetric = prometheus.NewDesc("muster_cluster_version_supported", "The highest cluster version that this member supports.", nil, nil)
	peerMetric    = prometheus.NewDesc("muster_peer_reachable", "Whether another member answered this one just now.", []string{"peer"}, nil)
)

// stateMetrics are those that take a walk or a question to find, once for each scrape.
type stateMetrics struct{ *Server }

func (stateMetrics) Describe(to chan<- *prometheus.Desc) {
	for _, metric := range []*prometheus.Desc{runsMetric, nodesMetric, roundsMetric, expiredMetric, versionMetric, highestMetric, peerMetric} {
		to <- metric
	}
}

func (s stateMetrics) Collect(to chan<- prometheus.Metric) {
	report := func(metric *prometheus.Desc, kind prometheus.ValueType, value int, labels ...string) {
		to <- prometheus.MustNewConstMetric(metric, kind, float64(value), labels...)
	}
	tally := s.machine.Tally()
	for number := range pb.RunState_name {
		if state := pb.RunState(number); state != 0 {
			report(runsMetric, prometheus.GaugeValue, tally.Runs[state], metering.Label(state, "RUN_STATE_"))
		}
	}
	for number := range pb.RoundEnding_Cause_name {
		if cause := pb.RoundEnding_Cause(number); cause != 0 {
			report(roundsMetric, prometheus.CounterValue, tally.RoundsEnded[cause], metering.Label(cause, "CAUSE_"))
		}
	}
	report(nodesMetric, prometheus.GaugeValue, tally.RunNodes)
	report(expiredMetric, prometheus.CounterValue, tally.LeasesExpired)
	report(versionMetric, prometheus.GaugeValue, int(s.machine.Version()))
	report(highestMetric, prometheus.GaugeValue, fsm.MaxVersion)

	response, _ := s.status(s.ctx, &pb.GetStatus{}) // only a hash can fail
	for _, member := range response.GetStatus().GetMembers() {
		if member.GetId() == response.GetStatus().GetMemberId() {
			continue
		}
		reachable := 0
		if member.GetReachable() {
			reachable = 1
		}
		// One that has been added may have no name until it has started.
		report(peerMetric, prometheus.GaugeValue, reachable, strings.ToValidUTF8(cmp.Or(member.GetName(), fmt.Sprintf("%x", member.GetId())), "?"))
	}
}
