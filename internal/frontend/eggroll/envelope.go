package eggroll

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/grpccodec"
	eggrollpb "github.com/muster/muster/proto/eggroll"
)

// uriRoot begins every URI that Eggroll's cluster manager serves.
const uriRoot = "v1/cluster-manager/"

// command takes an encoded request and returns the encoded response.
type command func(ctx context.Context, arg []byte) ([]byte, error)

// commandOf wraps a gRPC method.
func commandOf[Request any, RequestPointer interface {
	*Request
	proto.Message
}, Response proto.Message](method func(context.Context, RequestPointer) (Response, error)) command {
	return func(ctx context.Context, arg []byte) ([]byte, error) {
		req := RequestPointer(new(Request))
		if err := grpccodec.CheckParts(arg, req); err != nil {
			return nil, err
		}
		if err := proto.Unmarshal(arg, req); err != nil {
			return nil, fmt.Errorf("args[0] is not a %s: %w", proto.MessageName(req).Name(), err)
		}
		resp, err := method(ctx, req)
		if err != nil {
			return nil, err
		}
		return proto.Marshal(resp)
	}
}

// envelope is the CommandService.
type envelope struct {
	eggrollpb.UnimplementedCommandServiceServer
	commands map[string]command // by URI, without uriRoot
}

// Call reports every failure as INTERNAL, as Eggroll does.
func (e *envelope) Call(ctx context.Context, req *eggrollpb.CommandRequest) (*eggrollpb.CommandResponse, error) {
	name, rooted := strings.CutPrefix(req.GetUri(), uriRoot)
	run := e.commands[name]
	if !rooted || run == nil {
		return nil, status.Errorf(codes.Internal,
			"muster does not serve the Eggroll command %.200q; below %s it serves %s",
			req.GetUri(), uriRoot, strings.Join(slices.Sorted(maps.Keys(e.commands)), ", "))
	}
	if len(req.GetArgs()) == 0 {
		return nil, status.Errorf(codes.Internal, "%s: args is empty, but must hold the encoded request", name)
	}
	result, err := run(ctx, req.GetArgs()[0])
	if err != nil {
		return nil, status.Errorf(codes.Internal, "%s: %s", name, status.Convert(err).Message())
	}
	return &eggrollpb.CommandResponse{Id: req.GetId(), Results: [][]byte{result}}, nil
}
