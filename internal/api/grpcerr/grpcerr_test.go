package grpcerr

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestNoWriteOfUnknownOutcomeInvitesARetry(t *testing.T) {
	for code, name := range pb.Code_name {
		for _, ended := range []error{nil, context.Canceled, context.DeadlineExceeded} {
			err := ToStatus(errors.Join(&pb.Error{Code: pb.Code(code), OutcomeUnknown: true}, ended))
			assert.Equal(t, codes.Unknown, status.Code(err), "%s, %v", name, ended)
			assert.True(t, FromStatus(err).GetOutcomeUnknown())
		}
	}
}
