package canon

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/cespare/xxhash/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

func hashOf(record *logpb.Record) uint64 { return Hash(slices.Values([]*logpb.Record{record})) }

func TestTheFormIsAsDescribed(t *testing.T) {
	record := &logpb.Record{Record: &logpb.Record_Job{Job: &logpb.JobRecord{Record: &logpb.JobRecord_Job{Job: &logpb.JobRecord_Stored{
		Secrets: map[string]string{"b": "", "a": "1"},
		Job: &pb.Job{
			Serial: 300, Status: &pb.JobStatus{State: pb.JobState_JOB_STATE_FAILED, Reason: "any words", ExitCode: -1, Kill: true},
			Tasks: []*pb.Task{{Gpus: []uint32{0, 7}}},
		},
	}}}}}
	const (
		status = "\x01\x06" + "\x06" + "\x07\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01" + "\x09\x01" + "\x00"
		job    = "\x02\xac\x02" + "\x04" + status + "\x05\x01" + "\x03\x02\x00\x07\x00" + "\x00"
		whole  = "\x2d\x04" + "\x01" + job + "\x02\x02" + "\x01a\x011" + "\x01b\x00" + "\x00\x00\x00"
	)
	require.Equal(t, xxhash.Sum64String(whole), hashOf(record))
	require.Equal(t, len(whole)+ProseBytes, Size(record))
}

// path leads from a record to one of the plain fields below it.
type path []protoreflect.FieldDescriptor

func (p path) last() protoreflect.FieldDescriptor { return p[len(p)-1] }

func (p path) String() (text string) {
	for _, field := range p {
		text += "." + string(field.Name())
	}
	return text
}

func everyPath() (all []path) {
	var descend func(path, protoreflect.MessageDescriptor)
	descend = func(above path, message protoreflect.MessageDescriptor) {
		for i := range message.Fields().Len() {
			field := message.Fields().Get(i)
			here, inner := append(slices.Clone(above), field), field.Message()
			if field.IsMap() {
				inner = field.MapValue().Message()
			}
			if inner == nil {
				all = append(all, here)
			} else if !slices.Contains(above, field) {
				descend(here, inner)
			}
		}
	}
	descend(nil, (&logpb.Record{}).ProtoReflect().Descriptor())
	return all
}

// record has nothing but the path, which ends in the nth of some values, or in none for zero.
func (p path) record(n int) *logpb.Record {
	record := &logpb.Record{}
	message := record.ProtoReflect()
	for _, field := range p[:len(p)-1] {
		switch inner := message.Mutable(field); {
		case field.IsMap():
			message = inner.Map().Mutable(sample(field.MapKey(), 1).MapKey()).Message()
		case field.IsList():
			message = inner.List().AppendMutable().Message()
		default:
			message = inner.Message()
		}
	}
	switch field := p.last(); {
	case n == 0:
	case field.IsMap():
		message.Mutable(field).Map().Set(sample(field.MapKey(), 1).MapKey(), sample(field.MapValue(), n))
	case field.IsList():
		message.Mutable(field).List().Append(sample(field, n))
	default:
		message.Set(field, sample(field, n))
	}
	return record
}

func sample(field protoreflect.FieldDescriptor, n int) protoreflect.Value {
	text := strings.Repeat("words ", n*n*n*n*n) // the second needs a longer length
	return protoreflect.ValueOf(map[protoreflect.Kind]any{
		protoreflect.StringKind: text, protoreflect.BytesKind: []byte(text), protoreflect.BoolKind: n == 1, protoreflect.EnumKind: protoreflect.EnumNumber(n),
		protoreflect.Int32Kind: int32(-n), protoreflect.Int64Kind: int64(-n), protoreflect.Uint32Kind: uint32(n),
		protoreflect.Uint64Kind: uint64(n), protoreflect.Fixed64Kind: uint64(n),
	}[field.Kind()])
}

func TestEveryFieldIsHashedExceptTheTextOfProse(t *testing.T) {
	for _, p := range everyPath() {
		unset, one, other := p.record(0), p.record(1), p.record(2)
		if p.last().FullName() == unhashedField {
			assert.Equal(t, hashOf(unset), hashOf(one), "a member of the first release does not hash %s", p)
			continue
		}
		assert.NotEqual(t, hashOf(unset), hashOf(one), "%s", p)
		if prose[p.last().FullName()] {
			assert.Equal(t, hashOf(one), hashOf(other), "%s", p)
			assert.Equal(t, Size(one), Size(other), "%s", p)
		} else {
			assert.NotEqual(t, hashOf(one), hashOf(other), "%s", p)
		}
		for _, record := range []*logpb.Record{unset, one} {
			reflected := form{digest: xxhash.New()}
			reflected.message(record.ProtoReflect())
			assert.Equal(t, reflected.digest.Sum64(), hashOf(record), "keys.go differs at %s", p)
		}
	}
}

func TestFieldsOfALaterBuildDoNotCount(t *testing.T) {
	known := &logpb.Record{Record: &logpb.Record_Member{Member: &pb.Member{Name: "a"}}}
	more := proto.CloneOf(known)
	more.GetMember().ProtoReflect().SetUnknown([]byte("\xf8\x07\x01"))
	require.Equal(t, hashOf(known), hashOf(more))
}

// verbatim has the strings that are names, or that come whole out of the log. One
// that ends in a dot stands for a message that does.
var verbatim = strings.Fields(`
	AccessRecord.User. IssuedToken. JobRecord.Stored.secrets NodeRecord.unfit RunRecord.id
	Alarm. ArriveAtBarrier. CheckpointStorage. Distribution. JobCode. JobData. JobResources. JobService. JobSpec. Member.
	NodeOffer. NodeSpec. Permission. RankEnvironment. RankFailure. Role. ServiceAddress. TaskStatus. User.
	AbsentRanks.host Assignment.master_address Assignment.namespace AuthResult.token Job.owner JobAttempt.nodes
	JobExplanation.Obstacle.id JobExplanation.Obstacle.team Node.drain_reason NodeUse.jobs Run.id Status.trouble Status.version
	Task.address Task.node TaskAssignment.secrets Team.name WaitList.Blocked.waiter
	JobStatus.awaited_nodes TaskWork.folders WorkSource.node`)

func TestEveryStringIsProseOrVerbatim(t *testing.T) {
	unmet := maps.Clone(prose)
	for _, p := range everyPath() {
		field := p.last()
		delete(unmet, field.FullName())
		if field.Kind() != protoreflect.StringKind && (!field.IsMap() || field.MapValue().Kind() != protoreflect.StringKind) {
			continue
		}
		name := strings.TrimPrefix(string(field.FullName()), string(field.ParentFile().Package())+".")
		listed := slices.Contains(verbatim, name) || slices.Contains(verbatim, strings.TrimSuffix(name, string(field.Name())))
		assert.NotEqual(t, prose[field.FullName()], listed, "%s belongs in prose if Apply words it, and otherwise in verbatim", name)
	}
	assert.Empty(t, unmet, "the state has no such fields")
}
