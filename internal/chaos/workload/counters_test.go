package workload_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/chaos/access"
	"github.com/muster/muster/internal/chaos/workload"
	"github.com/muster/muster/internal/nodetest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// shrugging is a store that never says what became of an add.
type shrugging struct {
	access.Store
	shrugged atomic.Bool
}

func (s *shrugging) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if loneStep(req).GetAdd() == nil {
		return s.Store.Do(ctx, req)
	}
	s.shrugged.Store(true)
	return nil, &pb.Error{Code: pb.Code_CODE_NO_QUORUM, Message: "the leader changed", OutcomeUnknown: true}
}

func TestAnAddWithNoDeadlineMustLearnItsOutcome(t *testing.T) {
	store := &shrugging{Store: nodetest.Start(t, 1).Server(0)}
	run, err := workload.Start(t.Context(), workload.Config{Clients: []access.Client{{Store: store, Protocol: access.Native}}, Light: true})
	require.NoError(t, err)
	require.Eventually(t, store.shrugged.Load, nodetest.Patience, nodetest.Poll)
	_, err = run.Finish(t.Context())
	require.ErrorContains(t, err, "the leader changed")
}
