// Package schema finds unknown fields and enum values in an encoded entry or call, and the cluster version that a call
// requires. It reads the encoding directly, since reflecting on decoded messages would cost more than applying them.
package schema

import (
	_ "embed"
	"fmt"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// version1 has a line for each message and enum that a call can hold: its name, and the numbers that it had in
// cluster version 1. It must never change.
//
//go:embed version1.txt
var version1 string

// released has one such list for each released version, starting at 1. A field that is in none of them requires the
// next version, so new fields are kept from older members automatically.
var released = []string{version1}

var (
	callSchema  = compile((&pb.Call{}).ProtoReflect().Descriptor(), parse(released))
	entrySchema = compile((&logpb.Entry{}).ProtoReflect().Descriptor(), nil)
)

// Need is the minimum cluster version of a call.
type Need struct {
	Version uint32
	// Feature names the field or enum value that requires Version.
	Feature string
}

// CheckCall returns the version that an encoded call requires, or an error if it has an unknown field or enum value.
func CheckCall(data []byte) (Need, error) {
	w := walker{enums: true, need: Need{Version: 1}}
	err := w.walk(callSchema, data)
	return w.need, err
}

// CheckEntry fails if an encoded entry has an unknown field, which includes an unknown command or request. It skips the
// calls in a format 1 entry, because the first release ignored their unknown fields.
func CheckEntry(format uint32, data []byte) error {
	w := walker{skipCalls: format == 1}
	return w.walk(entrySchema, data)
}

type message struct {
	name   protoreflect.FullName
	isCall bool
	// fields is indexed by number.
	fields []*field
}

type field struct {
	need Need
	kind protowire.Type
	// packable is set if the field may also be encoded as a packed list.
	packable bool
	message  *message
	// values is nil unless the field is an enum.
	values map[protoreflect.EnumNumber]Need
}

type walker struct {
	enums, skipCalls bool
	need             Need
}

func (w *walker) walk(m *message, data []byte) error {
	if m.isCall && w.skipCalls {
		return nil
	}
	for len(data) > 0 {
		number, kind, tagBytes := protowire.ConsumeTag(data)
		if tagBytes < 0 {
			return m.malformed()
		}
		if int(number) >= len(m.fields) || m.fields[number] == nil {
			return fmt.Errorf("%s has a field %d that this version of muster does not know", m.name, number)
		}
		f, rest := m.fields[number], data[tagBytes:]
		packed := f.packable && kind == protowire.BytesType
		size := protowire.ConsumeFieldValue(number, kind, rest)
		if size < 0 || (kind != f.kind && !packed) {
			return m.malformed()
		}
		value := rest[:size]
		if data = rest[size:]; kind == protowire.BytesType {
			value, _ = protowire.ConsumeBytes(value)
		}
		w.note(f.need)
		var err error
		if f.message != nil {
			err = w.walk(f.message, value)
		} else if f.values != nil && w.enums {
			err = w.walkEnum(f, value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *walker) walkEnum(f *field, data []byte) error {
	for len(data) > 0 {
		value, size := protowire.ConsumeVarint(data)
		need, known := f.values[protoreflect.EnumNumber(value)]
		if size < 0 || !known {
			return fmt.Errorf("%s has the value %d, which this version of muster does not know",
				f.need.Feature, int32(value))
		}
		w.note(need)
		data = data[size:]
	}
	return nil
}

func (w *walker) note(need Need) {
	if need.Version > w.need.Version {
		w.need = need
	}
}

func (m *message) malformed() error { return fmt.Errorf("%s is malformed", m.name) }

// history holds the fields and enum values of each released version.
type history []map[element]bool

type element struct {
	parent protoreflect.FullName
	number int
}

func parse(lists []string) (h history) {
	for _, list := range lists {
		elements := map[element]bool{}
		for line := range strings.Lines(list) {
			words := strings.Split(strings.TrimSuffix(line, "\n"), " ")
			for _, word := range words[1:] {
				number, _ := strconv.Atoi(word) // a test checks that the lists parse
				elements[element{protoreflect.FullName(words[0]), number}] = true
			}
		}
		h = append(h, elements)
	}
	return h
}

func (h history) need(d protoreflect.Descriptor, number int) Need {
	version := 1
	for version <= len(h) && !h[version-1][element{d.Parent().FullName(), number}] {
		version++
	}
	return Need{Version: uint32(version), Feature: string(d.FullName())}
}

func compile(root protoreflect.MessageDescriptor, h history) *message {
	c := compiler{history: h, done: map[protoreflect.FullName]*message{}}
	return c.message(root)
}

type compiler struct {
	history history
	done    map[protoreflect.FullName]*message
}

func (c compiler) message(d protoreflect.MessageDescriptor) *message {
	if m := c.done[d.FullName()]; m != nil {
		return m
	}
	m := &message{name: d.FullName(), isCall: d.FullName() == "muster.v1.Call"}
	c.done[d.FullName()] = m
	for i := range d.Fields().Len() {
		f := d.Fields().Get(i)
		for len(m.fields) <= int(f.Number()) {
			m.fields = append(m.fields, nil)
		}
		m.fields[f.Number()] = c.field(f)
	}
	return m
}

func (c compiler) field(d protoreflect.FieldDescriptor) *field {
	f := &field{need: c.history.need(d, int(d.Number())), kind: wireType(d.Kind())}
	f.packable = d.IsList() && f.kind != protowire.BytesType
	switch {
	case d.FullName() == "muster.log.v1.Entry.batches":
		f.message = c.message((&logpb.Batch{}).ProtoReflect().Descriptor())
	case d.Message() != nil:
		f.message = c.message(d.Message())
	case d.Enum() != nil:
		f.values = map[protoreflect.EnumNumber]Need{}
		for i := range d.Enum().Values().Len() {
			value := d.Enum().Values().Get(i)
			f.values[value.Number()] = c.history.need(value, int(value.Number()))
		}
	}
	return f
}

func wireType(kind protoreflect.Kind) protowire.Type {
	switch kind {
	case protoreflect.MessageKind, protoreflect.StringKind, protoreflect.BytesKind:
		return protowire.BytesType
	case protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind, protoreflect.DoubleKind:
		return protowire.Fixed64Type
	case protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind, protoreflect.FloatKind:
		return protowire.Fixed32Type
	}
	return protowire.VarintType
}
