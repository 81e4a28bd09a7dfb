package etcd

import (
	"context"
	"errors"
	"slices"

	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Alarm responds to an activation or deactivation with the alarm concerned, as etcd does. Deactivating NOSPACE succeeds
// but does nothing, since that alarm clears automatically.
func (s *maintenanceService) Alarm(ctx context.Context, r *etcdpb.AlarmRequest) (*etcdpb.AlarmResponse, error) {
	// A member with a CORRUPT alarm refuses reads, but must still list it.
	if _, err := s.call(ctx, ops.Batch()); err != nil && !errors.Is(err, rpctypes.ErrGRPCCorrupt) {
		return nil, err
	}
	resp, err := s.do(ctx, ops.Status(&pb.GetStatus{}))
	if err != nil {
		return nil, err
	}
	answer := &etcdpb.AlarmResponse{Header: s.header(resp.GetRevision())}
	named := &pb.Alarm{
		Kind: pb.Alarm_Kind(r.GetAlarm()), MemberId: r.GetMemberID(), Detail: "raised through etcd's Alarm call",
	}
	deactivate := r.GetAction() == etcdpb.AlarmRequest_DEACTIVATE
	set := &pb.Request{Body: &pb.Request_SetAlarm{SetAlarm: &pb.SetAlarm{Alarm: named, Clear: deactivate}}}
	switch r.GetAction() {
	case etcdpb.AlarmRequest_GET:
		for _, alarm := range resp.GetStatus().GetAlarms() {
			if named.GetKind() == pb.Alarm_KIND_UNSPECIFIED || named.GetKind() == alarm.GetKind() {
				answer.Alarms = append(answer.Alarms, alarmMember(alarm))
			}
		}
		return answer, nil
	case etcdpb.AlarmRequest_DEACTIVATE:
		active := slices.ContainsFunc(resp.GetStatus().GetAlarms(), func(a *pb.Alarm) bool {
			return a.GetKind() == named.GetKind() && a.GetMemberId() == named.GetMemberId()
		})
		if named.GetKind() != pb.Alarm_KIND_CORRUPT || !active {
			return answer, nil
		}
	default:
		if named.GetKind() != pb.Alarm_KIND_CORRUPT {
			return nil, unsupported("raising any alarm but CORRUPT by hand")
		}
	}
	if _, err := s.do(ctx, set); err != nil {
		return nil, err
	}
	answer.Alarms = append(answer.Alarms, alarmMember(named))
	return answer, nil
}

func alarmMember(alarm *pb.Alarm) *etcdpb.AlarmMember {
	return &etcdpb.AlarmMember{MemberID: alarm.GetMemberId(), Alarm: etcdpb.AlarmType(alarm.GetKind())}
}
