package tcpstore

import (
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/bubble"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestRanksThatArriveBehindAnAddShareTheNext(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var (
			a      arrivals
			ranks  sync.WaitGroup
			deltas []int64
		)
		commit := make(chan struct{})
		write := func(req *pb.Request) (*pb.Response, error) {
			deltas = append(deltas, req.GetTxn().GetSuccess()[0].GetAdd().GetDelta())
			<-commit
			return &pb.Response{Revision: int64(len(deltas))}, nil
		}
		for rank := range 10 {
			ranks.Go(func() {
				response, err := a.count([]byte("barrier"), write)
				assert.NoError(t, err)
				assert.EqualValues(t, min(rank+1, 2), response.GetRevision())
			})
			synctest.Wait()
		}
		close(commit)
		ranks.Wait()
		require.Equal(t, []int64{1, 9}, deltas)
		require.Empty(t, a.latest)
	})
}
