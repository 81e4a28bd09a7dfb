package checks

import (
	pb "github.com/muster/muster/proto/muster/v1"
)

func (v *validator) importStep(step *pb.Import) {
	switch {
	case v.prefixBytes > 0:
		v.fail(pb.Code_CODE_INVALID, "an import fills the whole keyspace, so it takes no prefix")
	case step.GetStep() == nil:
		v.fail(pb.Code_CODE_INVALID, "an import's step is empty, or of a kind that this version does not know")
	case step.GetBegin() != nil &&
		(step.GetBegin().GetRevision() < 1 || step.GetBegin().GetRevision() > maxImportRevision):
		v.fail(pb.Code_CODE_INVALID, "%d cannot be a store's revision", step.GetBegin().GetRevision())
	}
	v.count(len(step.GetChunk().GetKvs()) + len(step.GetChunk().GetLeases()))
	for _, kv := range step.GetChunk().GetKvs() {
		v.importedKey(kv)
	}
	for _, lease := range step.GetChunk().GetLeases() {
		v.ttl(lease.GetTtlMs())
		if lease.GetId() == 0 || lease.GetRemainingMs() < 0 || lease.GetRemainingMs() > lease.GetTtlMs() {
			v.fail(pb.Code_CODE_INVALID, "there can be no lease %d with %d of %d ms left",
				lease.GetId(), lease.GetRemainingMs(), lease.GetTtlMs())
		}
	}
}

// maxImportRevision leaves the revision room to grow.
const maxImportRevision = 1 << 62

func (v *validator) importedKey(kv *pb.KeyValue) {
	if v.failure != nil {
		return
	}
	v.write(kv.GetKey(), kv.GetValue())
	// The first write to a store makes revision 2.
	if kv.GetVersion() < 1 || kv.GetCreateRevision() < 2 || kv.GetModRevision() < kv.GetCreateRevision() {
		v.fail(pb.Code_CODE_INVALID, "it cannot have version %d, create revision %d and mod revision %d",
			kv.GetVersion(), kv.GetCreateRevision(), kv.GetModRevision())
	}
	if v.failure != nil {
		v.failure = pb.Errorf(v.failure.GetCode(), "key %.256q: %s", kv.GetKey(), v.failure.GetMessage())
	}
}
