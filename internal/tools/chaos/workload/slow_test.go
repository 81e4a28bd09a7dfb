package workload_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/chaos/workload"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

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
	store := slow{Store: membertest.Start(t, 1).Server(0), delay: 150 * time.Millisecond}
	for _, finding := range judge(t, []driver.Client{{Store: store, Protocol: driver.Native}}, (*workload.Run).HasEnough) {
		assert.Equal(t, check.Pass, finding.Verdict, "%s", finding)
	}
}
