package simulation

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/chaos/workload"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

func native(store driver.Store) []driver.Client {
	return []driver.Client{{Store: store, Protocol: driver.Native}}
}

func startLoad(t *testing.T, store driver.Store) *workload.Run {
	load, err := workload.Start(t.Context(), workload.Config{Clients: native(store)})
	require.NoError(t, err)
	return load
}

func TestAShortRunIsNoPass(t *testing.T) {
	t.Parallel()
	findings := judge(t, simcluster.Config{Size: 1}, func(t *testing.T, c *simcluster.Cluster) *workload.Run {
		return startLoad(t, c.Client())
	})
	assert.Equal(t, check.Inconclusive, check.Worst(slices.Collect(maps.Values(findings))))
}

// slow is a sound store that every call takes a while to reach.
type slow struct {
	driver.Store
	delay time.Duration
}

func (s slow) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if !wake.After(ctx, s.delay) {
		return nil, &pb.Error{Code: pb.Code_CODE_TIMEOUT, Message: "not sent in time"}
	}
	return s.Store.Do(ctx, req)
}

func TestAStoreSlowerThanAWaitIsStillJudged(t *testing.T) {
	t.Parallel()
	requireAllPass(t, judge(t, simcluster.Config{Size: 1}, func(t *testing.T, c *simcluster.Cluster) *workload.Run {
		load := startLoad(t, slow{Store: c.Client(), delay: 150 * time.Millisecond})
		awaitEnough(c, load)
		return load
	}))
}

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
		"a write under a live lease is refused": {
			when: isSighting,
			with: &pb.Error{Code: pb.Code_CODE_INVALID, Message: "planted"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			simcluster.Test(t, simcluster.Config{Size: 1}, func(t *testing.T, c *simcluster.Cluster) {
				store.Store = c.Client()
				load := startLoad(t, store)
				c.Eventually("the error has been given", store.struck.Load)
				_, err := load.Finish(c.Context())
				require.ErrorContains(t, err, "planted")
			})
		})
	}
}
