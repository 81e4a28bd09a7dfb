package watch_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestAnImportWakesWaitsAndEndsTheWatchesThatItSkips(t *testing.T) {
	run(t, func(b bench) {
		imported, absent := b.wait(&pb.Wait{Keys: keys("a")}), b.wait(&pb.Wait{Keys: keys("b")})
		watchFrom := func(revision int64) func() (*pb.WatchResponse, *pb.Error) {
			watcher, _, err := b.hub.Watch(b.Context(), &pb.WatchRequest{Key: []byte("a"), StartRevision: revision}, b.machine.Guard(nil, nil))
			require.Nil(b, err)
			return func() (response *pb.WatchResponse, err *pb.Error) {
				for len(response.GetEvents()) == 0 && err == nil {
					response, err = watcher.Next(b.Context())
				}
				return response, err
			}
		}
		fromNow, fromImport, fromAfter := watchFrom(0), watchFrom(50), watchFrom(51)

		id := b.log.Must(ops.BeginImport(50)).GetImportId()
		b.log.Must(ops.StageImport(id, &pb.Import_Chunk{Kvs: []*pb.KeyValue{{Key: []byte("a"), CreateRevision: 50, ModRevision: 50, Version: 1}}}))
		require.Nil(b, imported())
		b.log.Must(ops.CommitImport(id, 1, 0))
		require.EqualValues(b, 50, imported().GetRevision())
		require.Nil(b, absent())

		for _, next := range []func() (*pb.WatchResponse, *pb.Error){fromNow, fromImport, watchFrom(50)} {
			_, err := next()
			require.Equal(b, pb.Code_CODE_COMPACTED, err.GetCode())
			require.EqualValues(b, 51, err.GetOldestRevision())
		}
		b.log.Must(put("a", "new"))
		response, err := fromAfter()
		require.Nil(b, err)
		require.EqualValues(b, 2, response.GetEvents()[0].GetKv().GetVersion())
	})
}
