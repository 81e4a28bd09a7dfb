package clientport

import (
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// healthWatchInterval is how soon a gRPC health watch learns of a change.
const healthWatchInterval = 250 * time.Millisecond

// health answers over HTTP and gRPC. Every service shares the one verdict.
type health struct {
	healthpb.UnimplementedHealthServer
	server  *grpc.Server
	trouble func() string
	alarms  func() []*pb.Alarm
}

func registerHealth(p *Port, cfg Config) {
	h := &health{server: p.GRPC.Server, trouble: cfg.Trouble, alarms: cfg.Alarms}
	healthpb.RegisterHealthServer(p.GRPC, h)
	p.HTTP.Handle("GET /health", h)
}

// ServeHTTP answers in etcd's words, for the probes written against them, and adds a detail.
func (h *health) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	verdict := struct {
		Health string `json:"health"`
		Reason string `json:"reason"`
		Detail string `json:"detail,omitempty"`
	}{Health: "true"}
	w.Header().Set("Content-Type", "application/json")
	if alarm := h.alarm(r.URL.Query()["exclude"]); alarm != nil {
		verdict.Health, verdict.Reason, verdict.Detail = "false", "ALARM "+alarm.Word(), alarm.GetDetail()
		w.WriteHeader(http.StatusServiceUnavailable)
	} else if trouble := h.trouble(); trouble != "" && r.URL.Query().Get("serializable") != "true" {
		verdict.Health, verdict.Reason, verdict.Detail = "false", "RAFT NO LEADER", trouble
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(verdict) // it fails only if the caller has gone
}

// alarm returns the first whose kind is not excluded, or nil.
func (h *health) alarm(excluded []string) *pb.Alarm {
	if h.alarms == nil {
		return nil
	}
	for _, alarm := range h.alarms() {
		if !slices.Contains(excluded, alarm.Word()) {
			return alarm
		}
	}
	return nil
}

func (h *health) verdict(service string) healthpb.HealthCheckResponse_ServingStatus {
	if _, known := h.server.GetServiceInfo()[service]; service != "" && !known {
		return healthpb.HealthCheckResponse_SERVICE_UNKNOWN
	}
	if h.trouble() != "" {
		return healthpb.HealthCheckResponse_NOT_SERVING
	}
	return healthpb.HealthCheckResponse_SERVING
}

func (h *health) Check(_ context.Context, req *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	verdict := h.verdict(req.GetService())
	if verdict == healthpb.HealthCheckResponse_SERVICE_UNKNOWN {
		return nil, status.Errorf(codes.NotFound, "there is no service %.256q", req.GetService())
	}
	return &healthpb.HealthCheckResponse{Status: verdict}, nil
}

func (h *health) Watch(req *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	ctx, sent := stream.Context(), healthpb.HealthCheckResponse_UNKNOWN
	for again := true; again; again = wake.After(ctx, healthWatchInterval) {
		if verdict := h.verdict(req.GetService()); verdict != sent {
			if err := stream.Send(&healthpb.HealthCheckResponse{Status: verdict}); err != nil {
				return err
			}
			sent = verdict
		}
	}
	return status.FromContextError(ctx.Err()).Err()
}
