package clientport

import (
	"context"
	"errors"
	"runtime"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/grpccodec"
	"github.com/muster/muster/internal/util/memlimit"
)

// Server is a gRPC server whose requests and replies are subject to its port's backpressure.
type Server struct {
	*grpc.Server
	memory *backpressure
}

// RegisterService wraps the handlers, since an interceptor would allocate more for every call.
func (s Server) RegisterService(service *grpc.ServiceDesc, impl any) {
	wrapped := *service
	wrapped.Methods = slices.Clone(service.Methods)
	wrapped.Streams = slices.Clone(service.Streams)
	for i, method := range service.Methods {
		wrapped.Methods[i].Handler = func(
			impl any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor,
		) (any, error) {
			c := s.memory.recipient(ctx)
			defer c.beginCall()()
			reply, err := method.Handler(impl, ctx, func(into any) error { return c.receive(decode, into) }, intercept)
			if err != nil {
				return nil, err
			}
			return c.admitReply(ctx, reply)
		}
	}
	for i, method := range service.Streams {
		wrapped.Streams[i].Handler = func(impl any, stream grpc.ServerStream) error {
			c := s.memory.recipient(stream.Context())
			defer c.beginCall()()
			return method.Handler(impl, serverStream{stream, c})
		}
	}
	s.Server.RegisterService(&wrapped, impl)
}

// beginCall counts a call only if it begins while memory is short. Older ones are not the cause.
func (c *conn) beginCall() (end func()) {
	if c == nil || !c.memory.limit.At(memlimit.High) {
		return func() {}
	}
	c.other.Add(callBytes)
	return func() { c.other.Add(-callBytes) }
}

type serverStream struct {
	grpc.ServerStream
	conn *conn
}

func (s serverStream) RecvMsg(into any) error { return s.conn.receive(s.ServerStream.RecvMsg, into) }

func (s serverStream) SendMsg(reply any) error {
	reply, err := s.conn.admitReply(s.Context(), reply)
	if err != nil {
		return err
	}
	if s.conn != nil {
		// gRPC blocks here once it has queued largeBytes for the stream, beside this reply.
		s.conn.other.Add(2 * largeBytes)
		defer s.conn.other.Add(-2 * largeBytes)
	}
	return s.ServerStream.SendMsg(reply)
}

// incoming is a request to decode, of which the codec reports the size.
type incoming struct {
	into any
	size int
	// refusal is returned apart, since gRPC would call an error of the codec internal.
	refusal error
}

func (c *conn) receive(decode func(any) error, into any) error {
	request := &incoming{into: into}
	err := decode(request)
	if c != nil {
		c.decoded(int64(request.size))
		c.memory.limit.Allocated(int64(request.size))
	}
	if request.refusal != nil {
		return request.refusal
	}
	return err
}

// admitReply returns a small reply as it is, and a largeReply once there is room.
func (c *conn) admitReply(ctx context.Context, reply any) (any, error) {
	if c == nil {
		return reply, nil
	}
	var size int
	switch reply := reply.(type) {
	case interface{ SizeVT() int }:
		size = reply.SizeVT()
	case proto.Message:
		size = proto.Size(reply)
	}
	defer c.memory.limit.Allocated(int64(size))
	if size < largeBytes {
		c.leaving.Add(int64(size))
		return reply, nil
	}
	release, err := c.reserve(ctx, int64(size))
	if err != nil {
		return nil, status.FromContextError(err).Err()
	}
	if c.isHTTP { // the room is released when the JSON has been written
		return reply, nil
	}
	large := &largeReply{reply: reply, release: release}
	// gRPC does not free what it is given for a call that has just been cancelled.
	runtime.AddCleanup(large, func(release func()) { release() }, release)
	return large, nil
}

// largeReply is a reply that has room. It poses as the pool of its own encoding, and
// so learns when gRPC has sent the last of it.
type largeReply struct {
	mem.NopBufferPool
	reply   any
	encoded mem.Buffer
	release func()
}

func (r *largeReply) Put(*[]byte) {
	r.encoded.Free()
	r.release()
}

// portCodec also knows incoming and largeReply.
type portCodec struct{ encoding.CodecV2 }

func (c portCodec) Unmarshal(data mem.BufferSlice, into any) error {
	request, ok := into.(*incoming)
	if !ok {
		return c.CodecV2.Unmarshal(data, into)
	}
	request.size = data.Len()
	err := c.CodecV2.Unmarshal(data, request.into)
	if errors.Is(err, grpccodec.ErrTooManyParts) {
		request.refusal = status.Error(codes.InvalidArgument, "muster: "+err.Error())
		return nil
	}
	return err
}

func (c portCodec) Marshal(from any) (mem.BufferSlice, error) {
	large, ok := from.(*largeReply)
	if !ok {
		return c.CodecV2.Marshal(from)
	}
	parts, err := c.CodecV2.Marshal(large.reply)
	if err != nil {
		large.release()
		return nil, err
	}
	defer parts.Free()
	large.reply = nil
	large.encoded = parts.MaterializeToBuffer(grpccodec.Buffers)
	return mem.BufferSlice{mem.NewBuffer(new(large.encoded.ReadOnlyData()), large)}, nil
}
