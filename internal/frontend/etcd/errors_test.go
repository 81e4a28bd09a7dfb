package etcd

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestNoWriteOfUnknownOutcomeInvitesARetry(t *testing.T) {
	for code, name := range pb.Code_name {
		for _, ended := range []error{nil, context.Canceled, context.DeadlineExceeded} {
			err := toStatus(errors.Join(&pb.Error{Code: pb.Code(code), OutcomeUnknown: true}, ended))
			assert.Equal(t, codes.Unknown, status.Code(err), "%s, %v", name, ended)
			assert.ErrorIs(t, rpctypes.Error(err), rpctypes.ErrTimeoutDueToConnectionLost, "what clientv3 makes of it")
		}
	}
}
