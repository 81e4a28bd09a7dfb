package eggroll

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestOnlyAnUnappliedWriteInvitesARetry(t *testing.T) {
	failure := pb.Errorf(pb.Code_CODE_NO_QUORUM, "no quorum")
	assert.Equal(t, codes.Unavailable, status.Code(toStatus(failure)))
	failure.OutcomeUnknown = true
	assert.Equal(t, codes.Unknown, status.Code(toStatus(failure)))
}
