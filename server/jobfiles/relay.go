package jobfiles

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
)

const (
	// maxAgentQueries limits the data that competes with an agent's lease renewals on its connection.
	maxAgentQueries = 16
	// answerTimeout is how long an agent has to answer, including the wait for a free slot.
	answerTimeout = 30 * time.Second
	// Once a query has taken pingAfter, the agent is pinged to check that it is alive. Pings need no slot.
	pingAfter   = time.Second
	pingTimeout = 3 * time.Second
	// hopTimeout is added when a query is relayed through another member.
	hopTimeout = time.Second
)

type agent struct {
	ctx     context.Context
	queries chan *pb.RelayedQuery
	turns   *semaphore.Weighted

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan *pb.RelayedAnswer
}

// Attach relays a node's queries to its agent until ctx or the stream ends. The caller must then end the stream. A
// later connection for the same node replaces this one.
func (s *Service) Attach(ctx context.Context, node string, stream backend.AgentStream) error {
	a := &agent{
		queries: make(chan *pb.RelayedQuery), turns: semaphore.NewWeighted(maxAgentQueries),
		waiting: map[uint64]chan *pb.RelayedAnswer{},
	}
	ctx, end := context.WithCancelCause(ctx)
	defer context.AfterFunc(s.ctx, func() { end(errClosed) })()
	a.ctx = ctx
	s.mu.Lock()
	s.agents[node] = a
	s.mu.Unlock()
	go func() { end(a.send(stream)) }()
	go func() { end(a.receive(stream)) }()
	<-ctx.Done()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.agents[node] == a {
		delete(s.agents, node)
	}
	return context.Cause(ctx)
}

func (a *agent) send(stream backend.AgentStream) error {
	for {
		select {
		case query := <-a.queries:
			if err := stream.Send(query); err != nil {
				return err
			}
		case <-a.ctx.Done():
			return nil
		}
	}
}

func (a *agent) receive(stream backend.AgentStream) error {
	for {
		answer, err := stream.Recv()
		if err != nil {
			return err
		}
		if waiting := a.forget(answer.GetId()); waiting != nil {
			waiting <- answer
		}
	}
}

func (a *agent) forget(id uint64) chan *pb.RelayedAnswer {
	a.mu.Lock()
	defer a.mu.Unlock()
	waiting := a.waiting[id]
	delete(a.waiting, id)
	return waiting
}

var errAgentGone = errors.New("the agent has gone")

func (a *agent) ask(ctx context.Context, query *pb.FileQuery) (*pb.RelayedAnswer, error) {
	if query.GetQuery() != nil {
		if err := a.turns.Acquire(ctx, 1); err != nil {
			return nil, err
		}
		defer a.turns.Release(1)
	}
	answers := make(chan *pb.RelayedAnswer, 1)
	a.mu.Lock()
	a.lastID++
	relayed := &pb.RelayedQuery{Id: a.lastID, Query: query}
	a.waiting[relayed.Id] = answers
	a.mu.Unlock()
	defer a.forget(relayed.Id)
	for unsent := a.queries; ; {
		select {
		case unsent <- relayed:
			unsent = nil
		case answer := <-answers:
			return answer, nil
		case <-a.ctx.Done():
			return nil, errAgentGone
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func agentAway(node string) error {
	return pb.Errorf(pb.Code_CODE_NODE_AWAY, "the agent of node %s does not answer", node)
}

func timeoutFor(query *pb.FileQuery) time.Duration {
	if query.GetQuery() == nil {
		return pingTimeout
	}
	return answerTimeout
}

func (s *Service) askAgent(ctx context.Context, query *pb.FileQuery) (*pb.FileAnswer, error) {
	s.mu.Lock()
	a := s.agents[query.GetNode()]
	s.mu.Unlock()
	if a == nil {
		return nil, agentAway(query.GetNode())
	}
	ctx, cancel := context.WithTimeout(ctx, timeoutFor(query))
	defer cancel()
	relayed, err := a.ask(ctx, query)
	switch {
	case err != nil:
		return nil, agentAway(query.GetNode())
	case relayed.GetError() != nil:
		return nil, relayed.GetError()
	}
	return relayed.GetAnswer(), nil
}

// Query asks a node's agent, through whichever member the agent is connected to.
func (s *Service) Query(ctx context.Context, query *pb.FileQuery) (answer *pb.FileAnswer, err error) {
	node := query.GetNode()
	err = s.queries.with(ctx, func() error {
		s.mu.Lock()
		route, known := s.routes[node]
		s.mu.Unlock()
		if known {
			if answer, err = s.askWithPings(ctx, route, query); !isAway(err) {
				return err
			}
		}
		if route, err = s.search(ctx, node); err == nil {
			answer, err = s.askWithPings(ctx, route, query)
		}
		return err
	})
	return answer, err
}

func isAway(err error) bool { return backend.HasCode(err, pb.Code_CODE_NODE_AWAY) }

// askWithPings waits for a slow query only while the agent answers pings, to tell a slow disk from a dead machine.
func (s *Service) askWithPings(ctx context.Context, via uint64, query *pb.FileQuery) (*pb.FileAnswer, error) {
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	go func() {
		for wake.After(ctx, pingAfter) && s.ping(via, query.GetNode()) == nil {
		}
		giveUp()
	}()
	return s.askVia(ctx, via, query)
}

// ping ignores its caller's context and runs to its timeout, so that the transport drops a silent connection.
func (s *Service) ping(via uint64, node string) error {
	if _, err := s.askVia(s.ctx, via, &pb.FileQuery{Node: node}); isAway(err) {
		return err
	}
	return nil
}

func (s *Service) askVia(ctx context.Context, via uint64, query *pb.FileQuery) (*pb.FileAnswer, error) {
	if self, _ := s.cluster.Members(); via == self.ID {
		return s.askAgent(ctx, query)
	}
	answer, err := s.call(ctx, via, &peerpb.FilesCall{Call: &peerpb.FilesCall_AskAgent{AskAgent: query}},
		timeoutFor(query)+hopTimeout)
	if err != nil && pb.AsError(err) == nil {
		return nil, agentAway(query.GetNode())
	}
	return answer, err
}

// search finds the member that a node's agent is connected to. It pings the agent through each member, since a member
// can still hold a connection that the agent abandoned long ago.
func (s *Service) search(ctx context.Context, node string) (route uint64, _ error) {
	s.mu.Lock()
	delete(s.routes, node)
	s.mu.Unlock()
	self, peers := s.cluster.Members()
	ping := func(via consensus.Member) (uint64, error) { return via.ID, s.ping(via.ID, node) }
	for _, route := range wake.AskAll(ctx, append(slices.Clip(peers), self), pingTimeout+hopTimeout, ping) {
		s.mu.Lock()
		s.routes[node] = route
		s.mu.Unlock()
		return route, nil
	}
	return 0, cmp.Or(context.Cause(ctx), agentAway(node))
}
