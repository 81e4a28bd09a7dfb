package jobs

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestAnEndedJobCostsTheSameInOtherWords(t *testing.T) {
	cost := func(reason string) int {
		status, history := &pb.JobStatus{State: failed, Reason: reason}, []*pb.JobAttempt{{Reason: reason}}
		return newJob(&pb.Job{Spec: &pb.JobSpec{}, Status: status, History: history}, nil).endedCost()
	}
	longest := truncateReason(strings.Repeat("x", 5000))
	require.Equal(t, cost("short"), cost(longest))
	require.Greater(t, cost(longest), 2*len(longest))
}
