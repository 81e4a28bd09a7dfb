package testbed

import (
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestConvergedNeedsEqualHashesAtOneIndex(t *testing.T) {
	at := func(id, index, hash uint64) answer {
		return answer{
			member: &Member{}, Status: &pb.Status{
				MemberId: id, LeaderId: 1, CommitIndex: 9, AppliedIndex: index, StateHash: hash,
			},
		}
	}
	require.NoError(t, survey{at(1, 9, 0xa), at(2, 9, 0xa)}.converged())
	require.ErrorContains(t, survey{at(1, 9, 0xa), at(2, 8, 0xb)}.converged(), "not at the same index")
	require.ErrorContains(t, survey{at(1, 9, 0xa), at(2, 9, 0xb)}.converged(), "have diverged")
}
