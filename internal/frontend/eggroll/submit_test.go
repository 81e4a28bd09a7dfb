package eggroll

import (
	"context"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/testkit/bubble"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
)

// stalledUploads fails one upload for each token that it is given.
type stalledUploads struct {
	backend.Files
	begun atomic.Int32
	fail  chan struct{}
}

func (s *stalledUploads) PutCode(context.Context, io.ReaderAt, int64) (*pb.JobCode, error) {
	s.begun.Add(1)
	<-s.fail
	return nil, io.ErrClosedPipe
}

func TestFewSubmissionsAreUnpackedAtOnce(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		store := &stalledUploads{fail: make(chan struct{})}
		defer close(store.fail)
		j, req := newJobs(store, Config{}), &eggrollpb.SubmitJobRequest{Options: map[string]string{ScriptOption: "/train.py"}}
		for range packingAtOnce + 2 {
			go func() { _, _ = j.enqueue(context.Background(), &pb.JobSpec{}, req) }()
		}
		synctest.Wait()
		assert.EqualValues(t, packingAtOnce, store.begun.Load())
		store.fail <- struct{}{}
		synctest.Wait()
		assert.EqualValues(t, packingAtOnce+1, store.begun.Load())
	})
}
