package web

import (
	"context"
	"fmt"
	"net/url"

	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

type cluster struct {
	ID         string   `json:"id"`
	Version    string   `json:"version"`
	Trouble    string   `json:"trouble"`
	Term       uint64   `json:"term"`
	Revision   int64    `json:"revision"`
	Keys       int64    `json:"keys"`
	Leases     int64    `json:"leases"`
	UsedBytes  int64    `json:"used_bytes"`
	QuotaBytes int64    `json:"quota_bytes"`
	Alarms     []string `json:"alarms"`
	Members    []member `json:"members"`
	// Bounds are the upper bounds, in seconds, of the buckets in a member's Calls.
	Bounds []float64 `json:"bounds"`
}

type member struct {
	ID        string   `json:"id"`
	Name      string   `json:"name"`
	URLs      []string `json:"urls"`
	Self      bool     `json:"self"`
	Leader    bool     `json:"leader"`
	Learner   bool     `json:"learner"`
	Reachable bool     `json:"reachable"`
	Applied   uint64   `json:"applied"`
	// Lag is how many entries this member is behind the most advanced one.
	Lag   uint64         `json:"lag"`
	Calls *pb.CallCounts `json:"calls"`
}

func clusterView(ctx context.Context, c *caller, _ url.Values) (any, error) {
	resp, err := c.Do(ctx, ops.Status(&pb.GetStatus{Activity: true}))
	if err != nil {
		return nil, err
	}
	s := resp.GetStatus()
	var furthest uint64
	for _, m := range s.GetMembers() {
		furthest = max(furthest, m.GetActivity().GetAppliedIndex())
	}
	return cluster{
		ID: fmt.Sprintf("%016x", s.GetClusterId()), Version: s.GetVersion(), Trouble: s.GetTrouble(), Term: s.GetTerm(),
		Revision: s.GetRevision(), Keys: s.GetKeys(), Leases: s.GetLeases(),
		UsedBytes: s.GetUsedBytes(), QuotaBytes: s.GetQuotaBytes(), Bounds: metering.LatencyBuckets,
		Alarms: lists.Map(s.GetAlarms(), func(a *pb.Alarm) string { return a.Word() + ": " + a.GetDetail() }),
		Members: lists.Map(s.GetMembers(), func(m *pb.Member) member {
			applied := m.GetActivity().GetAppliedIndex()
			return member{
				ID: fmt.Sprintf("%016x", m.GetId()), Name: m.GetName(), URLs: append([]string{}, m.GetClientUrls()...),
				Self: m.GetId() == s.GetMemberId(), Leader: m.GetId() == s.GetLeaderId(), Learner: m.GetLearner(),
				Reachable: m.GetReachable(), Applied: applied, Lag: furthest - applied,
				Calls: m.GetActivity().GetCalls(),
			}
		}),
	}, nil
}
