// Package jobfiles is a member's part in moving jobs' code, logs and outputs, none of which go through the Raft log.
// Code is stored on the members' disks. Logs and outputs stay on the nodes, and are relayed a chunk at a time.
//
// It checks no permissions; the server does.
package jobfiles

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/singleflight"

	"github.com/muster/muster/internal/api/backend"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/jobfiles/codestore"
)

// The limits on concurrent work of each kind. Further work waits.
const (
	maxUploads = 8
	maxFetches = 4
	// maxHashings leaves CPU for raft when every node asks for code at once.
	maxHashings = 2
	// maxQueries stays below the transport's limit on calls from one peer.
	maxQueries = 128
)

// Cluster is what the service needs of its member.
type Cluster interface {
	Members() (self consensus.Member, peers []consensus.Member)
	// CallFiles gives up on a peer that has not answered within the timeout.
	CallFiles(ctx context.Context, to uint64, call *peerpb.FilesCall, timeout time.Duration) (*peerpb.FilesReply, error)
	// NeededCode returns the code of the jobs that have not ended, as far as this member knows.
	NeededCode() []*pb.JobCode
	// CatchUp reports whether the member has applied all that was committed.
	CatchUp(ctx context.Context) bool
}

// Service is safe for concurrent use.
type Service struct {
	cluster Cluster
	store   *codestore.Store
	logger  hclog.Logger

	uploads, fetches, hashings, queries slots
	// obtaining shares one fetch among all callers that need the same code.
	obtaining singleflight.Group
	// lastSource is the member that last supplied a copy.
	lastSource atomic.Uint64

	ctx        context.Context
	stop       context.CancelFunc
	goroutines sync.WaitGroup

	mu sync.Mutex
	// replicatedAt has the time at which each archive was last known to be on a majority.
	replicatedAt map[codeKey]time.Time
	// lost has the needed archives for which the latest repair found no copy on any member.
	lost map[codeKey]bool
	// kept has an entry for each active call of Keep.
	kept map[*pb.JobCode]struct{}
	// agents has the agents connected to this member. routes has the member through which each node last answered.
	agents map[string]*agent
	routes map[string]uint64
}

func New(cluster Cluster, store *codestore.Store, logger hclog.Logger) *Service {
	s := &Service{
		cluster: cluster, store: store, logger: logger,
		uploads: make(slots, maxUploads), fetches: make(slots, maxFetches),
		hashings: make(slots, maxHashings), queries: make(slots, maxQueries),
		replicatedAt: map[codeKey]time.Time{}, agents: map[string]*agent{}, routes: map[string]uint64{},
		kept: map[*pb.JobCode]struct{}{},
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s
}

// Close cancels the work in progress, and returns once none of it can touch the disk.
func (s *Service) Close() {
	s.mu.Lock()
	s.stop()
	s.mu.Unlock()
	s.goroutines.Wait()
}

var errClosed = pb.Errorf(pb.Code_CODE_CLOSED, "the member is shutting down")

// track runs work that Close must wait for.
func (s *Service) track(work func() error) error {
	s.mu.Lock()
	if s.ctx.Err() != nil {
		s.mu.Unlock()
		return errClosed
	}
	s.goroutines.Add(1)
	s.mu.Unlock()
	defer s.goroutines.Done()
	return work()
}

func (s *Service) Answer(ctx context.Context, from uint64, call *peerpb.FilesCall) *peerpb.FilesReply {
	var answer *pb.FileAnswer
	var err error
	switch call := call.GetCall().(type) {
	case *peerpb.FilesCall_Hold:
		err = s.obtain(ctx, call.Hold, from, recheckAfter)
	case *peerpb.FilesCall_HoldAll:
		err = s.holdAll(ctx)
	case *peerpb.FilesCall_Held:
		s.markReplicated(call.Held)
	case *peerpb.FilesCall_ReadCode:
		answer, err = s.readCode(call.ReadCode)
	case *peerpb.FilesCall_AskAgent:
		answer, err = s.askAgent(ctx, call.AskAgent)
	default:
		err = errors.New("the call is unknown to this member")
	}
	return &peerpb.FilesReply{Answer: answer, Error: backend.Sendable(err)}
}

// call returns a *pb.Error only if the peer has answered.
func (s *Service) call(ctx context.Context, to uint64, call *peerpb.FilesCall,
	timeout time.Duration) (*pb.FileAnswer, error) {
	reply, err := s.cluster.CallFiles(ctx, to, call, timeout)
	if err == nil && reply.GetError() != nil {
		return nil, reply.GetError()
	}
	return reply.GetAnswer(), err
}

// slots is a semaphore that limits one kind of concurrent work.
type slots chan struct{}

func (s slots) with(ctx context.Context, work func() error) error {
	select {
	case s <- struct{}{}:
		defer func() { <-s }()
		return work()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
