package fsm_test

import (
	"math"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

var extremeValues = map[protoreflect.Kind][]any{
	protoreflect.Int64Kind:  {int64(-1), int64(math.MaxInt64), int64(math.MinInt64)},
	protoreflect.Uint64Kind: {uint64(math.MaxUint64)},
	protoreflect.Uint32Kind: {uint32(math.MaxUint32)},
	protoreflect.EnumKind:   {protoreflect.EnumNumber(-1)},
}

// extremes returns copies of a message, each with one field, at any depth,
// cleared, shortened or at an extreme. Changing bytes at random seldom gets there.
func extremes[M proto.Message](message M) (copies []M) {
	walkExtremes(message.ProtoReflect(), func() { copies = append(copies, proto.CloneOf(message)) })
	return copies
}

func walkExtremes(m protoreflect.Message, emit func()) {
	for fields, i := m.Descriptor().Fields(), 0; i < fields.Len(); i++ {
		field := fields.Get(i)
		if !m.Has(field) {
			continue
		}
		old := m.Get(field)
		if field.IsList() {
			walkListExtremes(old.List(), field.Kind(), emit)
			continue
		}
		for _, value := range extremeValues[field.Kind()] {
			m.Set(field, protoreflect.ValueOf(value))
			emit()
		}
		m.Clear(field)
		emit()
		m.Set(field, old)
		if field.Message() != nil {
			walkExtremes(old.Message(), emit)
		}
	}
}

func walkListExtremes(list protoreflect.List, kind protoreflect.Kind, emit func()) {
	for i := range list.Len() {
		old := list.Get(i)
		for _, value := range extremeValues[kind] {
			list.Set(i, protoreflect.ValueOf(value))
			emit()
		}
		list.Set(i, old)
		if kind == protoreflect.MessageKind {
			walkExtremes(old.Message(), emit)
		}
	}
	last := list.Get(list.Len() - 1)
	list.Truncate(list.Len() - 1)
	emit()
	list.Append(last)
}
