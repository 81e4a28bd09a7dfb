// Package canon hashes and measures state in a canonical form that every build agrees on. Members of different builds
// compare the hashes, and charge the sizes to their budgets.
//
// The protobuf encoding is not suitable: it leaves the order of fields and map entries to the encoder, and it includes
// human-readable text ("prose") that a later build may reword. The canonical form is:
//
//	message        for each field that is set, in order of number: the number, the value; then 0
//	list           the count, the values
//	map            the count, then keys and values in the order of the keys as text
//	string, bytes  the length, the bytes
//	prose          nothing, so only its presence counts
//
// All numbers are varints of their 64-bit two's complement. A field that a later
// build adds changes nothing while it is unset.
package canon

import (
	"cmp"
	"encoding/binary"
	"iter"
	"slices"

	"github.com/cespare/xxhash/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// ProseBytes is the size charged for a prose field, whatever its length. Apply uses it, so changing it changes how old
// logs replay.
const ProseBytes = 1 << 10

// prose lists the human-readable fields that Apply writes. Apply may test whether one is empty, but must not otherwise
// depend on its text.
var prose = map[protoreflect.FullName]bool{
	"muster.log.v1.BarrierRecord.failure":     true,
	"muster.log.v1.NodeRecord.benched":        true,
	"muster.log.v1.RunRecord.founder":         true,
	"muster.log.v1.RunRecord.lost":            true,
	"muster.log.v1.RunRecord.outcome":         true,
	"muster.v1.Barrier.failure":               true,
	"muster.v1.Barrier.summary":               true,
	"muster.v1.Error.message":                 true,
	"muster.v1.JobAttempt.reason":             true,
	"muster.v1.JobExplanation.Reason.message": true,
	"muster.v1.JobStatus.reason":              true,
	"muster.v1.NodeView.lost":                 true,
	"muster.v1.NodeView.outcome":              true,
	"muster.v1.NodeView.reason":               true,
	"muster.v1.RoundEnding.node":              true,
	"muster.v1.RoundEnding.silent":            true,
	"muster.v1.RoundEnding.summary":           true,
	"muster.v1.Run.awaited":                   true,
	"muster.v1.Run.outcome":                   true,
	"muster.v1.RunNode.reason":                true,
}

// unhashedField is left out of the canonical form. A member publishes it while others may still run a build that does
// not know it. Those keep it in their state and snapshots as an unknown field, but do not hash it.
const unhashedField protoreflect.FullName = "muster.v1.Member.max_version"

func Hash(records iter.Seq[*logpb.Record]) uint64 {
	f := form{digest: xxhash.New()}
	for record := range records {
		f.record(record)
	}
	return f.digest.Sum64()
}

// Size returns the length of a message's canonical form, plus ProseBytes for each prose field.
func Size(message proto.Message) int {
	var f form
	f.message(message.ProtoReflect())
	return f.size
}

type form struct {
	// digest is nil if only the size is wanted.
	digest *xxhash.Digest
	size   int
}

func (f *form) write(data []byte) {
	if f.size += len(data); f.digest != nil {
		_, _ = f.digest.Write(data) // it cannot fail
	}
}

func (f *form) number(n uint64) {
	var buffer [binary.MaxVarintLen64]byte
	f.write(binary.AppendUvarint(buffer[:0], n))
}

func (f *form) bytes(data []byte) {
	f.number(uint64(len(data)))
	f.write(data)
}

func (f *form) message(message protoreflect.Message) {
	fields := make([]protoreflect.FieldDescriptor, 0, 16)
	for all, i := message.Descriptor().Fields(), 0; i < all.Len(); i++ {
		if message.Has(all.Get(i)) && all.Get(i).FullName() != unhashedField {
			fields = append(fields, all.Get(i))
		}
	}
	slices.SortFunc(fields, func(a, b protoreflect.FieldDescriptor) int { return cmp.Compare(a.Number(), b.Number()) })
	for _, field := range fields {
		f.number(uint64(field.Number()))
		switch value := message.Get(field); {
		case field.IsMap():
			f.entries(field, value.Map())
		case field.IsList():
			list := value.List()
			f.number(uint64(list.Len()))
			for i := range list.Len() {
				f.value(field, list.Get(i))
			}
		default:
			f.value(field, value)
		}
	}
	f.number(0)
}

func (f *form) entries(field protoreflect.FieldDescriptor, entries protoreflect.Map) {
	keys := make([]protoreflect.MapKey, 0, entries.Len())
	for key := range entries.Range {
		keys = append(keys, key)
	}
	slices.SortFunc(keys, func(a, b protoreflect.MapKey) int { return cmp.Compare(a.String(), b.String()) })
	f.number(uint64(len(keys)))
	for _, key := range keys {
		f.value(field.MapKey(), key.Value())
		f.value(field.MapValue(), entries.Get(key))
	}
}

func (f *form) value(field protoreflect.FieldDescriptor, value protoreflect.Value) {
	switch field.Kind() {
	case protoreflect.MessageKind:
		f.message(value.Message())
	case protoreflect.StringKind:
		if prose[field.FullName()] {
			f.size += ProseBytes
		} else {
			f.bytes([]byte(value.String()))
		}
	case protoreflect.BytesKind:
		f.bytes(value.Bytes())
	case protoreflect.BoolKind:
		if value.Bool() {
			f.number(1)
		} else {
			f.number(0)
		}
	case protoreflect.EnumKind:
		f.number(uint64(value.Enum()))
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind, protoreflect.Fixed32Kind, protoreflect.Fixed64Kind:
		f.number(value.Uint())
	default: // the state has no floating point
		f.number(uint64(value.Int()))
	}
}
