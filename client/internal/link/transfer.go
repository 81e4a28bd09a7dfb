package link

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/grpcerr"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// transferPause is the delay before retrying a failed transfer on the same connection.
const transferPause = 250 * time.Millisecond

// Transfer runs attempt on the current member, and retries on whichever member is current, until it succeeds or fails
// permanently.
func (l *Link) Transfer(ctx context.Context, attempt func(context.Context, musterrpc.FileServiceClient) error) error {
	var trouble *pb.Error
	for ctx.Err() == nil {
		current, switched, err := l.await(ctx)
		if err != nil {
			return err
		}
		once, end := context.WithCancel(ctx)
		var token string
		if given, _ := metadata.FromOutgoingContext(ctx); len(given.Get(auth.Header)) == 0 && l.login != nil {
			token = l.ownToken()
			once = metadata.AppendToOutgoingContext(once, auth.Header, token)
		}
		err = attempt(once, current.files)
		end()
		broken, remote := status.FromError(err)
		if err == nil || !remote {
			return err
		}
		switch trouble = grpcerr.FromStatus(err); trouble.GetCode() {
		case pb.Code_CODE_CLOSED, pb.Code_CODE_NO_QUORUM, pb.Code_CODE_BUSY:
		case pb.Code_CODE_TIMEOUT:
			trouble = nil
		case pb.Code_CODE_UNSPECIFIED:
			if !transient(broken.Code()) {
				return pb.Errorf(pb.Code_CODE_UNSPECIFIED, "%s", broken.Message())
			}
		default:
			if trouble = l.afterRefusal(ctx, token, trouble); trouble != nil {
				return trouble
			}
			continue
		}
		select {
		case <-switched:
		case <-ctx.Done():
		case <-time.After(transferPause):
		}
	}
	if trouble == nil {
		trouble = l.Trouble()
	}
	return backend.Interrupted(ctx, trouble, false)
}

func transient(code codes.Code) bool {
	return code == codes.Unavailable || code == codes.Canceled || code == codes.DeadlineExceeded
}
