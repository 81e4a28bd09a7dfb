package fsm_test

import (
	"bytes"
	"flag"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/fsmtest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// TestMain seeds the properties. -rapid.seed=0 -rapid.checks=N explores further.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "200", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

const steps = 60

func requireSame(t require.TestingT, want, got proto.Message, about ...any) {
	require.True(t, proto.Equal(want, got), "want %v\n got %v\n for %v", want, got, about)
}

func TestAgreesWithANaiveModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		machine, twin := fsm.New(), newModel()
		log := fsmtest.New(t, machine)
		check := func(req *pb.Request) {
			var got *pb.Response
			var failure *pb.Error
			if request.KindOf(req) == request.Read {
				got, _, failure = machine.Read(req)
			} else {
				reply := log.Write(req)
				got, failure = reply.GetResponse(), reply.GetError()
			}
			want, code := twin.run(req)
			require.Equal(t, code, failure.GetCode(), "%v", req)
			requireSame(t, want, got, req)
		}
		for range steps {
			g := generator{t, twin.revision()}
			check(g.request())
			if g.sometimes() {
				millis := g.number(0, 800)
				log.Advance(millis)
				twin.advance(millis)
			}
		}
		for revision := range twin.revision() + 2 {
			check(ops.Batch(ops.Range(&pb.RangeOp{End: []byte{0}, Revision: revision})))
		}

		// History, played forwards, leads from the oldest revision to the latest.
		history := machine.History()
		oldest := max(history.Compacted, 1)
		replayed := map[string]string{}
		for key, kv := range twin.revisions[oldest] {
			replayed[key] = string(kv.GetValue())
		}
		for _, change := range history.From(oldest + 1) {
			if delete(replayed, change.Key()); change.After != nil {
				replayed[change.Key()] = string(change.After.Value())
			}
		}
		require.Len(t, replayed, len(twin.latest()))
		for key, kv := range twin.latest() {
			require.Equal(t, string(kv.GetValue()), replayed[key])
		}
	})
}

func TestSnapshotAndReplayEqualReplayAlone(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		original := fsm.New()
		log := fsmtest.New(t, original)
		log.HistoryLimit = rapid.Int64Range(0, 5000).Draw(t, "history limit")
		cut := rapid.IntRange(0, steps-1).Draw(t, "cut")
		var snapshot *fsm.Snapshot
		var atCut *pb.Status
		for step := range steps {
			g := generator{t, original.History().Revision}
			if step == cut {
				snapshot, atCut = original.Snapshot(), original.HashedStatus()
			}
			log.TimeMillis += g.number(0, 250)
			if g.number(0, 15) == 15 {
				log.Term++
				log.Open()
			}
			log.Write(g.request(), g.request())
		}

		// It is saved only now, so it must have kept clear of the later writes.
		var saved bytes.Buffer
		require.NoError(t, snapshot.Save(&saved))
		restored, replayed := fsm.New(), fsm.New()
		require.NoError(t, restored.Restore(&saved))
		requireSame(t, atCut, restored.HashedStatus())

		for _, entry := range log.Entries {
			fromSnapshot, err := restored.Apply(entry.Index, entry.Term, entry.Data)
			require.NoError(t, err)
			fromStart, err := replayed.Apply(entry.Index, entry.Term, entry.Data)
			require.NoError(t, err)
			if entry.Index <= atCut.GetAppliedIndex() {
				require.Empty(t, fromSnapshot.Batches)
				continue
			}
			for i, reply := range fromStart.Batches[0].Replies {
				requireSame(t, reply, fromSnapshot.Batches[0].Replies[i])
			}
		}
		requireSame(t, original.HashedStatus(), replayed.HashedStatus())
		requireSame(t, original.HashedStatus(), restored.HashedStatus())
		require.Equal(t, save(t, original), save(t, restored), "one build chooses the same words, too")
	})
}
