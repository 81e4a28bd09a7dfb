package fsm

import (
	"cmp"
	"slices"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	maxAlarms           = 64
	maxAlarmDetailBytes = 1 << 10
)

// Alarms returns the active alarms. They must not be modified.
func (m *Machine) Alarms() []*pb.Alarm {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return slices.Clip(m.state.alarms)
}

func (s *state) setAlarm(alarm *pb.Alarm, clear bool) *pb.Error {
	if alarm.GetKind() != pb.Alarm_KIND_CORRUPT {
		return pb.Errorf(pb.Code_CODE_INVALID,
			"only a CORRUPT alarm is raised or cleared on request; NOSPACE follows the store's size")
	}
	alarms := slices.DeleteFunc(slices.Clone(s.alarms), func(a *pb.Alarm) bool {
		return a.GetMemberId() == alarm.GetMemberId()
	})
	if !clear {
		if len(alarms) >= maxAlarms || len(alarm.GetDetail()) > maxAlarmDetailBytes {
			return pb.Errorf(pb.Code_CODE_TOO_LARGE, "there can be %d alarms, each with %d bytes of detail",
				maxAlarms, maxAlarmDetailBytes)
		}
		alarms = append(alarms, alarm)
	}
	slices.SortFunc(alarms, func(a, b *pb.Alarm) int { return cmp.Compare(a.GetMemberId(), b.GetMemberId()) })
	s.alarms = alarms
	s.applied.AlarmsChanged = true
	return nil
}

// applyStateCheck only reports the step. The server does the hashing and comparing, because a corrupt state machine
// cannot be trusted to check itself.
func (s *state) applyStateCheck(check *logpb.StateCheck) *pb.Reply {
	s.applied.StateChecks = append(s.applied.StateChecks, check)
	if alarm := check.GetRaise(); alarm != nil {
		return &pb.Reply{Error: s.setAlarm(alarm, false)}
	}
	return &pb.Reply{}
}
