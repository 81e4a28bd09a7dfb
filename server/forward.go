package server

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"time"

	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
)

const (
	// forwardTimeout is how long a batch may stay neither applied nor refused.
	forwardTimeout = 5 * time.Second
	// retryPause follows a failure to reach the leader, unless the leader changes.
	retryPause = 20 * time.Millisecond
)

func (s *Server) sendProposals() {
	defer s.proposals.close()
	for s.proposals.changed.Wait(s.ctx) {
		// On a busy machine, callers that are ready to run get to join the batch.
		runtime.Gosched()
		if e := s.awaitLeader(); e != nil {
			s.sendBatch(e)
		}
	}
}

func (s *Server) sendBatch(e *epoch) {
	ctx, land := context.WithTimeout(e.ctx, forwardTimeout)
	batch := s.proposals.take(land)
	if batch == nil {
		land()
		return
	}
	await, err := s.submit(e, batch)
	id := batch.GetId()
	s.goroutines.Go(func() {
		if err == nil {
			err = cmp.Or(await(ctx), errNotLeader)
		}
		if !s.proposals.isInFlight(id) {
			return
		}
		// The batch keeps its place for a moment, or retries would spin.
		wake.After(ctx, retryPause)
		s.metrics.proposalsFailed.Add(float64(s.proposals.fail(id, "the leader did not confirm the write: "+err.Error())))
	})
}

// submit is the one path to the leader. await returns only with an error.
func (s *Server) submit(e *epoch, batch *logpb.Batch) (await func(context.Context) error, err error) {
	encoded, err := batch.MarshalVT()
	if err != nil {
		return nil, err
	}
	if e.office == nil {
		return s.transport.Forward(e.ctx, e.leader, encoded)
	}
	refused := make(chan error, 1)
	e.office.submit(encoded, func(err error) { refused <- err })
	return func(ctx context.Context) error {
		select {
		case err := <-refused:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}, nil
}

var errNotLeader = errors.New("the member is not the leader")
