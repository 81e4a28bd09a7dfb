package watch_test

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestWaitsAndWatchesShareABudgetForTheirKeys(t *testing.T) {
	run(t, func(b bench) {
		b.hub.Limits.KeyBytes = 1500
		long, guard := strings.Repeat("k", 1000), b.machine.Guard(nil, nil)
		watch := func(ctx context.Context) *pb.Error {
			_, _, err := b.hub.Watch(ctx, &pb.WatchRequest{Key: []byte(long)}, guard)
			return err
		}
		ctx, endWatch := context.WithCancel(b.Context())
		require.Nil(b, watch(ctx))
		_, err := b.hub.Wait(b.Context(), ops.Wait(&pb.Wait{Keys: keys(long)}), guard, func(int64) {})
		require.Equal(b, pb.Code_CODE_TOO_MANY, err.GetCode())

		endWatch()
		synctest.Wait()
		answer := b.wait(&pb.Wait{Keys: keys(long)})
		require.Equal(b, pb.Code_CODE_TOO_MANY, watch(b.Context()).GetCode())
		b.log.Must(put(long, "v"))
		require.NotNil(b, answer())
		require.Nil(b, watch(b.Context()))
	})
}
