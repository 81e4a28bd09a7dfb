package txn

import (
	"bytes"
	"cmp"

	"github.com/muster/muster/fsm/internal/keyspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (e *evaluation) holds(compare *pb.Compare) bool {
	r := e.scope.Range(compare.GetKey(), compare.GetEnd())
	if target, ok := compare.GetTarget().(*pb.Compare_Present); ok {
		present := e.view.Get(r.Start) != nil || e.view.QueueLen(r.Start) > 0
		return related(compare.GetRelation(), ordinal(present)-ordinal(target.Present))
	}
	empty := true
	for version := range e.view.Ascend(r) {
		if !related(compare.GetRelation(), order(version, compare)) {
			return false
		}
		empty = false
	}
	if !empty {
		return true
	}
	_, ofValue := compare.GetTarget().(*pb.Compare_Value)
	return !ofValue && related(compare.GetRelation(), order(&keyspace.Version{}, compare))
}

func order(version *keyspace.Version, compare *pb.Compare) int {
	switch target := compare.GetTarget().(type) {
	case *pb.Compare_Version:
		return cmp.Compare(version.Number, target.Version)
	case *pb.Compare_CreateRevision:
		return cmp.Compare(version.CreateRevision, target.CreateRevision)
	case *pb.Compare_ModRevision:
		return cmp.Compare(version.ModRevision, target.ModRevision)
	case *pb.Compare_Lease:
		return cmp.Compare(version.Lease(), target.Lease)
	default:
		return bytes.Compare(version.Value(), compare.GetValue())
	}
}

func related(relation pb.Compare_Relation, order int) bool {
	switch relation {
	case pb.Compare_RELATION_NOT_EQUAL:
		return order != 0
	case pb.Compare_RELATION_LESS:
		return order < 0
	case pb.Compare_RELATION_GREATER:
		return order > 0
	default:
		return order == 0
	}
}

func ordinal(b bool) int {
	if b {
		return 1
	}
	return 0
}
