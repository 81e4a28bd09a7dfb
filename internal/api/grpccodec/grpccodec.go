// Package grpccodec has gRPC's protobuf codec as muster's servers and its client
// need it. Both use a message's generated methods where that is safe,
// since they need no reflection.
package grpccodec

import (
	"fmt"

	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Buffers gives none of more than twice the size that is asked for, up to 1 MiB. gRPC's
// own pool gives 1 MiB for 33 KiB, which thousands of unsent replies would each hold.
// Making the pool fails only for sizes that no machine has.
var Buffers, _ = mem.NewBinaryTieredBufferPool(11, 12, 13, 14, 15, 16, 17, 18, 19, 20)

type generated interface {
	SizeVT() int
	MarshalToSizedBufferVT([]byte) (int, error)
	UnmarshalVT([]byte) error
}

type codec struct {
	encoding.CodecV2
	unmarshal func(data []byte, into proto.Message) error
}

// Server drops the fields of a request that it does not understand, as etcd does. Only native requests keep them, for
// the member to refuse a write that has any: without one of its fields it could mean something else. The generated
// decoder could neither drop them nor bound the nesting.
func Server() encoding.CodecV2 {
	return codec{encoding.GetCodecV2(grpcproto.Name), func(data []byte, into proto.Message) error {
		if err := CheckParts(data, into); err != nil {
			return err
		}
		switch into.(type) {
		case *pb.CallBatch, *pb.Request:
			return proto.Unmarshal(data, into)
		}
		return proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(data, into)
	}}
}

// Client trusts the member's replies.
func Client() encoding.CodecV2 {
	return codec{encoding.GetCodecV2(grpcproto.Name), func(data []byte, into proto.Message) error {
		if message, ok := into.(generated); ok {
			return message.UnmarshalVT(data)
		}
		return proto.Unmarshal(data, into)
	}}
}

func (c codec) Marshal(from any) (mem.BufferSlice, error) {
	switch message := from.(type) {
	case generated:
		return encode(message.SizeVT(), func(into []byte) error {
			_, err := message.MarshalToSizedBufferVT(into)
			return err
		})
	case proto.Message:
		return encode(proto.Size(message), func(into []byte) error {
			_, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(into[:0], message)
			return err
		})
	}
	return c.CodecV2.Marshal(from)
}

func encode(size int, fill func(into []byte) error) (mem.BufferSlice, error) {
	if mem.IsBelowBufferPoolingThreshold(size) {
		data := make(mem.SliceBuffer, size)
		return mem.BufferSlice{data}, fill(data)
	}
	data := Buffers.Get(size)
	return mem.BufferSlice{mem.NewBuffer(data, Buffers)}, fill(*data)
}

func (c codec) Unmarshal(data mem.BufferSlice, into any) error {
	message, ok := into.(proto.Message)
	if !ok {
		return fmt.Errorf("%T is not a protobuf message", into)
	}
	buffer := data.MaterializeToBuffer(Buffers)
	defer buffer.Free()
	return c.unmarshal(buffer.ReadOnlyData(), message)
}
