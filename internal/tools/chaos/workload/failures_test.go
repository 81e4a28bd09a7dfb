package workload_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/chaos/workload"
	pb "github.com/muster/muster/proto/muster/v1"
)

// failing is a store that answers some requests with one error.
type failing struct {
	driver.Store
	when   func(*pb.Request) bool
	with   *pb.Error
	struck atomic.Bool
}

func (f *failing) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if !f.when(req) {
		return f.Store.Do(ctx, req)
	}
	f.struck.Store(true)
	return nil, f.with
}

func TestErrorsThatNoFaultExplainsFailTheRun(t *testing.T) {
	for name, store := range map[string]*failing{
		"an add with no deadline has an unknown outcome": {
			when: func(req *pb.Request) bool { return string(loneStep(req).GetAdd().GetKey()) == "adds" },
			with: &pb.Error{Code: pb.Code_CODE_NO_QUORUM, Message: "planted", OutcomeUnknown: true},
		},
		"a write under a live lease is refused": {when: isSighting, with: &pb.Error{Code: pb.Code_CODE_INVALID, Message: "planted"}},
	} {
		t.Run(name, func(t *testing.T) {
			store.Store = membertest.Start(t, 1).Server(0)
			run, err := workload.Start(t.Context(), workload.Config{Clients: []driver.Client{{Store: store, Protocol: driver.Native}}})
			require.NoError(t, err)
			require.Eventually(t, store.struck.Load, membertest.Patience, membertest.Poll)
			_, err = run.Finish(t.Context())
			require.ErrorContains(t, err, "planted")
		})
	}
}
