package grpccodec

import (
	"fmt"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

const (
	// MaxParts bounds the messages and list items in a request. Two bytes on the wire can be a hundred
	// once decoded. The largest transaction that is valid has half as many.
	MaxParts = 1 << 20
	// A request of at most uncountedBytes is decoded without counting, since it cannot take much.
	uncountedBytes = 32 << 10
)

// ErrTooManyParts refuses a request that has more than MaxParts.
var ErrTooManyParts = fmt.Errorf("the request is too large: it has more than %d messages and list items", MaxParts)

// CheckParts returns ErrTooManyParts if data must not be decoded into a message. It allocates nothing.
func CheckParts(data []byte, into proto.Message) error {
	if len(data) > uncountedBytes && countParts(data, into.ProtoReflect().Descriptor(), 0) > MaxParts {
		return ErrTooManyParts
	}
	return nil
}

// countParts stops at what is malformed or too deep, since the decoder does so too.
func countParts(data []byte, message protoreflect.MessageDescriptor, depth int) (parts int) {
	for len(data) > 0 && parts <= MaxParts && depth <= protowire.DefaultRecursionLimit {
		number, wireType, tagLength := protowire.ConsumeTag(data)
		if tagLength < 0 {
			break
		}
		length := protowire.ConsumeFieldValue(number, wireType, data[tagLength:])
		if length < 0 {
			break
		}
		var content []byte
		if wireType == protowire.BytesType {
			content, _ = protowire.ConsumeBytes(data[tagLength:])
		}
		data = data[tagLength+length:]
		switch field := message.Fields().ByNumber(number); {
		case field == nil:
		case field.Message() != nil:
			parts += 1 + countParts(content, field.Message(), depth+1)
		case field.IsPacked():
			parts += 1 + countVarints(content)/8 // a number takes far less than a message
		case field.IsList():
			parts++
		}
	}
	return parts
}

func countVarints(data []byte) (count int) {
	for _, b := range data {
		if b < 0x80 {
			count++
		}
	}
	return count
}
