package server

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const alarmNoticeInterval = time.Second

// Alarms returns those in force, as far as this member has applied the log.
// Statuses, health checks, metrics and the log all take them from here.
func (s *Server) Alarms() []*pb.Alarm {
	return append(slices.Clip(s.machine.Alarms()), s.limiter.spaceAlarms(s.self.ID)...)
}

// heedAlarms follows each change to the machine's alarms.
func (s *Server) heedAlarms() {
	var refusal *pb.Error
	for _, alarm := range s.machine.Alarms() {
		if alarm.GetMemberId() == s.self.ID {
			refusal = pb.Errorf(pb.Code_CODE_CORRUPT, `member %s serves no clients while it has a CORRUPT alarm; see "Alarms" in docs/monitoring.md`, s.self.Name)
		}
	}
	s.corrupt.Store(refusal)
}

// refuseIfCorrupt lets through only what shows or clears the alarm. The member
// goes on voting, since its log is sound.
func (s *Server) refuseIfCorrupt(req *pb.Request) *pb.Error {
	refusal := s.corrupt.Load()
	if refusal == nil || req == nil || request.ConcernsAlarms(req) {
		return nil
	}
	return refusal
}

// watchAlarms logs them as they come and go. It also takes a corrupt member out
// of office, where it would pass its state on in snapshots, unless the heir
// could be corrupt too and hand the office back.
func (s *Server) watchAlarms() {
	var known []string
	for wake.After(s.ctx, alarmNoticeInterval) {
		var current []string
		for _, alarm := range s.Alarms() {
			name := fmt.Sprintf("%s/%x", alarm.Word(), alarm.GetMemberId())
			if current = append(current, name); !slices.Contains(known, name) {
				s.logger.Error("alarm raised", "alarm", name, "detail", alarm.GetDetail())
			}
		}
		for _, name := range known {
			if !slices.Contains(current, name) {
				s.logger.Info("alarm cleared", "alarm", name)
			}
		}
		known = current
		if s.corrupt.Load() != nil && s.epoch.Load().office != nil && len(s.machine.Alarms()) == 1 {
			ctx, cancel := context.WithTimeout(s.ctx, handOverTimeout)
			s.abdicate(ctx)
			cancel()
		}
	}
}

func (s *Server) registerAlarmMetrics(registry prometheus.Registerer) (err error) {
	for _, kind := range []*pb.Alarm{{Kind: pb.Alarm_KIND_NOSPACE}, {Kind: pb.Alarm_KIND_CORRUPT}} {
		options := prometheus.GaugeOpts{
			Name: "muster_alarm", Help: "Whether the cluster has an alarm of this kind.",
			ConstLabels: prometheus.Labels{"kind": strings.ToLower(kind.Word())},
		}
		err = errors.Join(err, registry.Register(prometheus.NewGaugeFunc(options, func() float64 {
			if slices.ContainsFunc(s.Alarms(), func(a *pb.Alarm) bool { return a.GetKind() == kind.GetKind() }) {
				return 1
			}
			return 0
		})))
	}
	return err
}
