package etcd

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// duplex is the client's side of a call that streams both ways.
type duplex[Request, Response any] interface {
	Send(*Request) error
	Recv() (Response, error)
	CloseSend() error
}

// routeStream serves a call whose body is a series of requests. It replaces etcd's generated handlers, which treat a
// malformed request as the end of the body and report no error.
func routeStream[Request any, Response proto.Message, Stream duplex[Request, Response]](
	mux *runtime.ServeMux, path string, open func(context.Context, ...grpc.CallOption) (Stream, error),
) error {
	return handlePost(mux, path, func(ctx context.Context, w http.ResponseWriter, r *http.Request) error {
		requests := jsonFormat.NewDecoder(r.Body)
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex() // it cannot fail on this server
		// The rest of an abandoned body must not be parsed as the next HTTP request.
		w.Header().Set("Connection", "close")
		first, err := nextRequest[Request](requests)
		if err != nil {
			return err
		}
		ctx, end := context.WithCancelCause(ctx)
		defer end(nil)
		stream, err := open(ctx)
		if err != nil {
			return err
		}
		_ = control.SetReadDeadline(time.Time{}) // the body may continue for as long as the responses do
		bodyRead := make(chan struct{})
		go func() {
			err := sendRequests[Request, Response](stream, first, requests)
			close(bodyRead)
			if err != nil {
				end(err)
			}
		}()
		runtime.ForwardResponseStream(ctx, mux, jsonFormat, w, r, func() (proto.Message, error) {
			response, err := stream.Recv()
			if cause := context.Cause(ctx); err != nil && status.Code(cause) == codes.InvalidArgument {
				err = cause
			}
			return response, err
		})
		end(nil)
		select {
		case <-bodyRead:
		default: // the body may not be read once the handler has returned
			_ = control.SetReadDeadline(time.Now())
			<-bodyRead
		}
		return nil
	})
}

func sendRequests[Request, Response any](stream duplex[Request, Response], req *Request,
	more runtime.Decoder) (err error) {
	for ; req != nil; req, err = nextRequest[Request](more) {
		if stream.Send(req) != nil {
			return nil // Recv returns the error
		}
	}
	if err != nil {
		return err
	}
	return stream.CloseSend()
}

// nextRequest returns nil, nil at the end of the body.
func nextRequest[Request any](body runtime.Decoder) (*Request, error) {
	req := new(Request)
	if err := body.Decode(req); errors.Is(err, io.EOF) {
		return nil, nil
	} else if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "muster: cannot read the request as JSON: %.500v", err)
	}
	return req, nil
}
