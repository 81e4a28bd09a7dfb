package importer_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/tools/importer"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The source in these tests is a cluster of muster's, through etcd's API.
// cluster-test imports from the real etcd.

func must(t *testing.T, b backend.Backend, req *pb.Request) *pb.Response {
	t.Helper()
	response, err := b.Do(t.Context(), req)
	require.NoError(t, err)
	return response
}

// filled has several pages of keys, of which the last is under lease 7.
func filled(t *testing.T, size int) *membertest.Cluster {
	source := membertest.Start(t, size)
	var puts []*pb.Op
	for i := range 300 {
		puts = append(puts, ops.Put(fmt.Appendf(nil, "key/%03d", i), []byte("v"), 0))
	}
	must(t, source.Server(0), ops.Grant(&pb.LeaseGrant{Id: 7, TtlMs: 600_000}))
	must(t, source.Server(0), ops.Batch(append(puts, ops.Put([]byte("leased"), nil, 7))...))
	return source
}

// importing calls meanwhile after the first chunk of each attempt.
func importing(t *testing.T, from []string, to backend.Backend, meanwhile func()) (importer.Result, error) {
	due := false
	return importer.Run(t.Context(), importer.Config{
		From: importer.Source{Endpoints: from}, To: to, Timeout: membertest.Timeout,
		Progress: func(format string, args ...any) {
			if due {
				meanwhile()
			}
			due = strings.HasPrefix(format, "copying revision") && args[1] == int64(0)
		},
	})
}

func TestCarriesOnWhenAMemberOfEitherSideGoes(t *testing.T) {
	t.Parallel()
	source, target := filled(t, 3), membertest.Start(t, 3)
	to := target.Client()
	result, err := importing(t, source.Endpoints(), to, func() {
		source.Stop(0)
		target.Stop(target.Leader())
	})
	require.NoError(t, err)
	require.EqualValues(t, 301, result.Keys)
	require.Len(t, ops.First(must(t, to, ops.Page{}.Request())).GetKvs(), 301)
}

func TestALeaseThatEndsDuringTheCopyTakesItsKeysAfterIt(t *testing.T) {
	t.Parallel()
	source, to := filled(t, 1), membertest.Start(t, 1).Client()
	result, err := importing(t, source.Endpoints(), to, func() { must(t, source.Server(0), ops.Revoke(7)) })
	require.NoError(t, err)
	require.Equal(t, importer.Result{Revision: 2, Keys: 301, Bytes: 2406, SourceRevision: 3}, result)
	require.Len(t, ops.First(must(t, to, ops.Page{Revision: 2}.Request())).GetKvs(), 301)
	require.Len(t, ops.First(must(t, to, ops.Page{Revision: 3}.Request())).GetKvs(), 300)
}

func TestALeaseKeepsTheTimeItHadLeft(t *testing.T) {
	t.Parallel()
	source, to := membertest.Start(t, 1), membertest.Start(t, 1).Client()
	// Only an import can age a lease without waiting.
	id := must(t, source.Server(0), ops.BeginImport(1)).GetImportId()
	must(t, source.Server(0), ops.StageImport(id, &pb.Import_Chunk{
		Leases: []*pb.Lease{{Id: -7, TtlMs: 9_000_000, RemainingMs: 3_000_000}},
	}))
	must(t, source.Server(0), ops.CommitImport(id, 0, 1))

	_, err := importing(t, source.Endpoints(), to, func() {})
	require.NoError(t, err)
	copied := must(t, to, &pb.Request{Body: &pb.Request_LeaseGet{LeaseGet: &pb.LeaseGet{Id: -7}}}).GetLease()
	require.EqualValues(t, 9_000_000, copied.GetTtlMs())
	require.InDelta(t, 3_000_000, copied.GetRemainingMs(), 600_000)
}

func TestGivesUpOnASourceThatKeepsCompacting(t *testing.T) {
	t.Parallel()
	source, to := filled(t, 1), membertest.Start(t, 1).Client()
	_, err := importing(t, source.Endpoints(), to, func() {
		revision := must(t, source.Server(0), ops.Batch(ops.Put([]byte("k"), nil, 0))).GetRevision()
		must(t, source.Server(0), &pb.Request{Body: &pb.Request_Compact{Compact: &pb.Compact{Revision: revision}}})
	})
	require.ErrorContains(t, err, "5 times in a row")
	require.EqualValues(t, 1, must(t, to, ops.Page{}.Request()).GetRevision())
}

func TestRefusesEndpointsOfTwoClusters(t *testing.T) {
	t.Parallel()
	first, second := filled(t, 1), filled(t, 1)
	_, err := importing(t, append(first.Endpoints(), second.Endpoints()...), membertest.Start(t, 1).Client(),
		func() { first.Stop(0) })
	require.ErrorContains(t, err, "another etcd cluster")
}

// garbling changes each chunk on its way.
type garbling struct {
	backend.Backend
	change func(*pb.Import_Chunk)
}

func (g garbling) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	req = proto.CloneOf(req)
	g.change(req.GetImport().GetChunk())
	return g.Backend.Do(ctx, req)
}

func TestTheCheckFindsAWrongCopy(t *testing.T) {
	t.Parallel()
	source := filled(t, 1)
	for message, change := range map[string]func(*pb.Import_Chunk){
		"in the 32 keys": func(chunk *pb.Import_Chunk) {
			for _, kv := range chunk.GetKvs() {
				kv.Version++
			}
		},
		"lease 7": func(chunk *pb.Import_Chunk) {
			for _, lease := range chunk.GetLeases() {
				lease.RemainingMs = 0
			}
		},
	} {
		_, err := importing(t, source.Endpoints(), garbling{membertest.Start(t, 1).Client(), change}, func() {})
		require.ErrorIs(t, err, importer.ErrMismatch)
		require.ErrorContains(t, err, message)
	}
}
