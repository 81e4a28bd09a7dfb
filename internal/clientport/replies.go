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
)

// Server is a gRPC server whose large replies go through its port's ledger.
type Server struct{ *grpc.Server }

// RegisterService wraps the handlers, since an interceptor would allocate for every call.
func (s Server) RegisterService(service *grpc.ServiceDesc, impl any) {
	wrapped := *service
	wrapped.Methods, wrapped.Streams = slices.Clone(service.Methods), slices.Clone(service.Streams)
	for i, method := range service.Methods {
		wrapped.Methods[i].Handler = func(impl any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
			reply, err := method.Handler(impl, ctx, decode, intercept)
			if err != nil {
				return nil, err
			}
			return admitReply(ctx, reply)
		}
	}
	for i, method := range service.Streams {
		wrapped.Streams[i].Handler = func(impl any, stream grpc.ServerStream) error { return method.Handler(impl, accountedStream{stream}) }
	}
	s.Server.RegisterService(&wrapped, impl)
}

type accountedStream struct{ grpc.ServerStream }

func (s accountedStream) SendMsg(reply any) error {
	reply, err := admitReply(s.Context(), reply)
	if err != nil {
		return err
	}
	return s.ServerStream.SendMsg(reply)
}

// admitReply returns a small reply as it is, and a large one as a parcel once there is room.
func admitReply(ctx context.Context, reply any) (any, error) {
	var size int
	switch reply := reply.(type) {
	case interface{ SizeVT() int }:
		size = reply.SizeVT()
	case proto.Message:
		size = proto.Size(reply)
	}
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

type parcelCodec struct{ encoding.CodecV2 }

func (c parcelCodec) Marshal(from any) (mem.BufferSlice, error) {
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
	p.reply, p.encoded = nil, parts.MaterializeToBuffer(mem.DefaultBufferPool())
	return mem.BufferSlice{mem.NewBuffer(new(p.encoded.ReadOnlyData()), p)}, nil
}
