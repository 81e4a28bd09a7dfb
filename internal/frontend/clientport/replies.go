package clientport

import (
	"context"
	"runtime"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/grpccodec"
)

// Server is a gRPC server whose calls count against its port's pools, and whose
// large replies go through its ledger.
type Server struct{ *grpc.Server }

// RegisterService wraps the handlers, since an interceptor would allocate more for every call.
func (s Server) RegisterService(service *grpc.ServiceDesc, impl any) {
	wrapped := *service
	wrapped.Methods, wrapped.Streams = slices.Clone(service.Methods), slices.Clone(service.Streams)
	for i, method := range service.Methods {
		wrapped.Methods[i].Handler = func(impl any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (reply any, err error) {
			call := CallOf(ctx)
			if err := call.beginHandler(service.ServiceName); err != nil {
				return nil, err
			}
			defer func() { call.endHandler(err) }()
			reply, err = method.Handler(impl, ctx, func(into any) error { return call.receive(decode, into) }, intercept)
			if err != nil {
				return nil, err
			}
			return admitReply(ctx, call, reply)
		}
	}
	for i, method := range service.Streams {
		wrapped.Streams[i].Handler = func(impl any, stream grpc.ServerStream) (err error) {
			call := CallOf(stream.Context())
			if err := call.beginHandler(service.ServiceName); err != nil {
				return err
			}
			defer func() { call.endHandler(err) }()
			return method.Handler(impl, accountedStream{stream, call})
		}
	}
	s.Server.RegisterService(&wrapped, impl)
}

type accountedStream struct {
	grpc.ServerStream
	call *Call
}

func (s accountedStream) RecvMsg(into any) error { return s.call.receive(s.ServerStream.RecvMsg, into) }

func (s accountedStream) SendMsg(reply any) error {
	reply, err := admitReply(s.Context(), s.call, reply)
	if err != nil {
		return err
	}
	return s.ServerStream.SendMsg(reply)
}

// admitReply returns a small reply as it is, and a large one as a parcel once there is room.
func admitReply(ctx context.Context, call *Call, reply any) (any, error) {
	var size int
	switch reply := reply.(type) {
	case interface{ SizeVT() int }:
		size = reply.SizeVT()
	case proto.Message:
		size = proto.Size(reply)
	}
	call.queue(size)
	if size < largeBytes {
		return reply, nil
	}
	a := accountOf(ctx)
	if a == nil {
		return reply, nil
	}
	release, err := a.admit(ctx, size)
	if err != nil {
		return nil, status.FromContextError(err).Err()
	}
	p := &parcel{reply: reply, release: release}
	// gRPC does not free what it is given for a call that has just been cancelled.
	runtime.AddCleanup(p, func(release func()) { release() }, release)
	return p, nil
}

// parcel is a reply that has room. It poses as the pool of its own encoding, and
// so learns when gRPC has sent the last of it.
type parcel struct {
	mem.NopBufferPool
	reply   any
	encoded mem.Buffer
	release func()
}

func (p *parcel) Put(*[]byte) {
	p.encoded.Free()
	p.release()
}

// accountingCodec knows a parcel for a reply, and a Call for a request.
type accountingCodec struct{ encoding.CodecV2 }

func (c accountingCodec) Unmarshal(data mem.BufferSlice, into any) error {
	if call, isCall := into.(*Call); isCall {
		into = call.into
		defer call.decoded(data.Len())
	}
	return c.CodecV2.Unmarshal(data, into)
}

func (c accountingCodec) Marshal(from any) (mem.BufferSlice, error) {
	p, isParcel := from.(*parcel)
	if !isParcel {
		return c.CodecV2.Marshal(from)
	}
	parts, err := c.CodecV2.Marshal(p.reply)
	if err != nil {
		p.release()
		return nil, err
	}
	defer parts.Free()
	p.reply, p.encoded = nil, parts.MaterializeToBuffer(grpccodec.Buffers)
	return mem.BufferSlice{mem.NewBuffer(new(p.encoded.ReadOnlyData()), p)}, nil
}
