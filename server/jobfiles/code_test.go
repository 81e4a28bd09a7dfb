package jobfiles

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/codepack"
	"github.com/muster/muster/internal/testkit/bubble"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/jobfiles/codestore"
)

// world is services on real disks, joined by calls, under a test's own clock.
type world struct {
	t        *testing.T
	members  []consensus.Member
	services []*Service
	dirs     []string

	mu     sync.Mutex
	cut    []int
	needed []*pb.JobCode
}

type view struct {
	*world
	self int
}

func (v view) Members() (consensus.Member, []consensus.Member) {
	return v.members[v.self], slices.Delete(slices.Clone(v.members), v.self, v.self+1)
}

func (v view) CallFiles(
	ctx context.Context, to uint64, call *peerpb.FilesCall, _ time.Duration,
) (*peerpb.FilesReply, error) {
	if !v.CatchUp(ctx) || !(view{v.world, int(to) - 1}).CatchUp(ctx) {
		return nil, errors.New("cut off")
	}
	return v.services[to-1].Answer(ctx, uint64(v.self+1), call), nil
}

func (v view) NeededCode() []*pb.JobCode {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.needed
}

func (v view) CatchUp(context.Context) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return !slices.Contains(v.cut, v.self)
}

const storeBytes = 3 * backend.ChunkBytes

// inWorld has three voters and a learner.
func inWorld(t *testing.T, test func(*testing.T, *world)) {
	bubble.Test(t, func(t *testing.T) {
		w := &world{t: t}
		for i := range 4 {
			w.members = append(w.members, consensus.Member{ID: uint64(i + 1), Name: fmt.Sprint("m", i), Learner: i == 3})
			w.dirs = append(w.dirs, filepath.Join(t.TempDir(), "code"))
			store, err := codestore.Open(w.dirs[i], storeBytes)
			require.NoError(t, err)
			w.services = append(w.services, New(view{w, i}, store, hclog.NewNullLogger()))
			t.Cleanup(w.services[i].Close)
		}
		for _, s := range w.services {
			go s.KeepReconciled(t.Context())
		}
		test(t, w)
	})
}

func (w *world) set(cut []int, needed ...*pb.JobCode) {
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.cut, w.needed = cut, needed
}

func archiveOf(t *testing.T, size int64) []byte {
	var archive bytes.Buffer
	w := codepack.NewWriter(&archive)
	require.NoError(t, w.File("f", 0, size, rand.NewChaCha8([32]byte{})))
	require.NoError(t, w.Close())
	return archive.Bytes()
}

func (w *world) put(at int, archive []byte) (*pb.JobCode, error) {
	code, err := codepack.Name(bytes.NewReader(archive))
	require.NoError(w.t, err)
	return code, w.services[at].Put(w.t.Context(), code, func(to io.Writer) error {
		_, err := to.Write(archive)
		return err
	})
}

func (w *world) path(member int, code *pb.JobCode) string {
	return filepath.Join(w.dirs[member], code.GetSha256())
}

// holders are the members whose folders have anything in them.
func (w *world) holders() (members []int) {
	synctest.Wait()
	for i, dir := range w.dirs {
		if entries, _ := os.ReadDir(dir); len(entries) > 0 {
			members = append(members, i)
		}
	}
	return members
}

func TestCodeIsReplicatedOnlyOnceAMajorityOfVotersHasIt(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.set([]int{1, 2})
		code, err := w.put(0, archiveOf(t, 10))
		assert.EqualError(t, err, "only 1 of 3 members have stored the code (m1: cut off; m2: cut off)")
		assert.Equal(t, []int{0, 3}, w.holders())
		assert.False(t, w.services[0].IsReplicated(code))

		w.set([]int{2})
		require.NoError(t, w.services[0].Put(t.Context(), code, nil), "what the member has is not sent again")
		assert.Equal(t, []int{0, 1, 3}, w.holders())
		assert.True(t, w.services[1].IsReplicated(code))
		assert.False(t, w.services[1].IsReplicated(&pb.JobCode{Sha256: code.GetSha256(), Bytes: 1}))
		time.Sleep(replicatedTTL)
		assert.False(t, w.services[1].IsReplicated(code))
	})
}

func TestCodeIsRepairedWhileNeededAndThenCollected(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.set([]int{2})
		archive := archiveOf(t, backend.ChunkBytes+1)
		code, err := w.put(0, archive)
		require.NoError(t, err)
		w.set(nil, code)
		time.Sleep(2 * keepTime)
		assert.Equal(t, []int{0, 1, 2, 3}, w.holders())

		require.NoError(t, os.Remove(w.path(1, code)))
		time.Sleep(2 * reconcilePeriod)
		assert.Equal(t, []int{0, 1, 2, 3}, w.holders())

		w.set([]int{3})
		time.Sleep(keepTime - time.Minute)
		assert.Len(t, w.holders(), 4)
		time.Sleep(2 * time.Minute)
		assert.Equal(t, []int{3}, w.holders(), "a member that may have missed a job deletes nothing")
		w.set(nil)
		time.Sleep(settleTime / 2)
		assert.Equal(t, []int{3}, w.holders())
		time.Sleep(settleTime)
		assert.Empty(t, w.holders())
	})
}

func TestADamagedCopyIsNeverServed(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		archive := archiveOf(t, 1000)
		code, err := w.put(0, archive)
		require.NoError(t, err)
		damage := func(members ...int) {
			synctest.Wait()
			for _, member := range members {
				require.NoError(t, os.WriteFile(w.path(member, code), make([]byte, len(archive)), 0o600))
			}
		}
		damage(0, 1, 2)
		file, err := w.services[0].Open(t.Context(), code)
		require.NoError(t, err)
		got, err := io.ReadAll(file)
		require.NoError(t, errors.Join(err, file.Close()))
		assert.Equal(t, archive, got)

		damage(0, 3)
		_, err = w.services[0].Open(t.Context(), code)
		assert.Equal(t, pb.Code_CODE_NOT_FOUND, pb.AsError(err).GetCode(), err)
		w.set([]int{3})
		_, err = w.services[0].Open(t.Context(), code)
		assert.Equal(t, pb.Code_CODE_NO_QUORUM, pb.AsError(err).GetCode(), "the member that is away may have it")
	})
}

func TestRefusedUploadsLeaveNothing(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		_, err := w.put(0, []byte("no archive"))
		assert.ErrorContains(t, err, "not a complete gzipped tar")
		_, err = w.put(0, archiveOf(t, storeBytes))
		assert.ErrorContains(t, err, "raise --code-store-bytes")

		archive := archiveOf(t, 10)
		code, err := codepack.Name(bytes.NewReader(archive))
		require.NoError(t, err)
		for want, sent := range map[string][]byte{"came as": archive[1:], "longer than": append(archive, 0)} {
			assert.ErrorContains(t, w.services[0].Put(t.Context(), code, func(to io.Writer) error {
				_, err := to.Write(sent)
				return err
			}), want)
		}
		assert.ErrorContains(t, w.services[0].Put(t.Context(), &pb.JobCode{Sha256: "../identity", Bytes: 1}, nil),
			"is not a SHA-256")
		assert.Empty(t, w.holders())
		assert.Zero(t, w.services[0].store.Used())
	})
}

func TestAFullMemberStillGetsWhatJobsNeed(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.set([]int{0})
		_, err := w.put(0, archiveOf(t, storeBytes-4000))
		require.ErrorContains(t, err, "only 1 of 3")
		w.set(nil)
		code, err := w.put(1, archiveOf(t, 8000))
		require.NoError(t, err)
		w.set(nil)
		require.NoFileExists(t, w.path(0, code))

		w.set(nil, code)
		file, err := w.services[0].Open(t.Context(), code)
		require.NoError(t, err)
		require.NoError(t, file.Close())
	})
}

func TestHoldsAllWaitsOnlyForCodeThatMayExist(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.set([]int{2, 3})
		code, err := w.put(0, archiveOf(t, 10))
		require.NoError(t, err)
		lost := &pb.JobCode{Sha256: strings.Repeat("0", 64), Bytes: 1}
		w.set([]int{0, 1}, code, lost)
		assert.ErrorContains(t, w.services[2].HoldsAll(t.Context(), 4), "m0: cut off")

		w.set(nil, code, lost)
		require.NoError(t, w.services[2].HoldsAll(t.Context(), 4))
		assert.FileExists(t, w.path(3, code))
		time.Sleep(repairPause / 2)
		w.set([]int{0}, code, lost)
		assert.NoError(t, w.services[2].HoldsAll(t.Context(), 4), "it is known to be lost")
	})
}

func TestKeptCodeOutlastsItsJob(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		code, err := w.put(0, archiveOf(t, 10))
		require.NoError(t, err)
		ctx, release := context.WithCancel(t.Context())
		w.services[1].Keep(ctx, code)
		time.Sleep(2 * keepTime)
		assert.Equal(t, []int{1}, w.holders())
		release()
		time.Sleep(2 * keepTime)
		assert.Empty(t, w.holders())
	})
}

func TestGatherGivesUpOnlyOnCodeThatNoMemberHas(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		lost := &pb.JobCode{Sha256: strings.Repeat("0", 64), Bytes: 1}
		w.set([]int{1}, lost)
		_, err := w.services[0].Gather(t.Context(), lost)
		assert.ErrorContains(t, err, "m1: cut off")

		w.set(nil, lost)
		time.Sleep(2 * reconcilePeriod)
		w.set([]int{1}, lost)
		time.Sleep(3 * repairPause)
		found, err := w.services[0].Gather(t.Context(), lost)
		assert.NoError(t, err, "the member that is away has said that it has none")
		assert.False(t, found)
	})
}
