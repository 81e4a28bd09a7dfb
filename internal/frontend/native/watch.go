package native

import (
	"cmp"
	"errors"
	"io"

	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

func (s *streamService) Watch(stream musterrpc.StreamService_WatchServer) error {
	req, err := stream.Recv()
	if err != nil {
		return err
	}
	ctx := stream.Context()
	req.Credential = cmp.Or(req.GetCredential(), auth.Credential(ctx))
	watch := s.member.OpenWatch(ctx, req)
	receive := func() error {
		for {
			_, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				<-ctx.Done() // events go on after a half-close
			}
			if err != nil {
				return err
			}
			watch.RequestProgress()
		}
	}
	send := func() error {
		for {
			response, err := watch.Recv()
			if err == nil {
				err = stream.Send(response)
			}
			if err != nil {
				return err
			}
		}
	}
	return s.run(receive, send)
}
