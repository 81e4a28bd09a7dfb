package jobfiles

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// maxAgentQueries bounds the data that shares an agent's connection with its lease's renewals.
	maxAgentQueries = 16
	// answerPatience is how long an agent has to answer, its wait for a turn included.
	answerPatience = 30 * time.Second
	// A query that has taken doubtAfter is followed by pings, which take no turn.
	doubtAfter   = time.Second
	pingPatience = 3 * time.Second
	// hopPatience is added for the way through another member.
	hopPatience = time.Second
)

// agent is one that is connected to this member.
type agent struct {
	ctx     context.Context
	queries chan *pb.RelayedQuery
	turns   slots

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan *pb.RelayedAnswer
}

// Attach takes a node's queries to its agent until ctx or the stream ends. The
// caller must then end the stream. A later connection for the node replaces this one.
func (s *Service) Attach(ctx context.Context, node string, stream backend.AgentStream) error {
	a := &agent{queries: make(chan *pb.RelayedQuery), turns: make(slots, maxAgentQueries), waiting: map[uint64]chan *pb.RelayedAnswer{}}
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

func away(node string) error {
	return pb.Errorf(pb.Code_CODE_NODE_AWAY, "the agent of node %s does not answer", node)
}

func patienceFor(query *pb.FileQuery) time.Duration {
	if query.GetQuery() == nil {
		return pingPatience
	}
	return answerPatience
}

// askAgent asks an agent that is connected here.
func (s *Service) askAgent(ctx context.Context, query *pb.FileQuery) (*pb.FileAnswer, error) {
	s.mu.Lock()
	a := s.agents[query.GetNode()]
	s.mu.Unlock()
	if a == nil {
		return nil, away(query.GetNode())
	}
	ctx, cancel := context.WithTimeout(ctx, patienceFor(query))
	defer cancel()
	var relayed *pb.RelayedAnswer
	var err error
	if query.GetQuery() == nil {
		relayed, err = a.ask(ctx, query)
	} else {
		err = a.turns.with(ctx, func() (err error) {
			relayed, err = a.ask(ctx, query)
			return err
		})
	}
	switch {
	case err != nil:
		return nil, away(query.GetNode())
	case relayed.GetError() != nil:
		return nil, relayed.GetError()
	}
	return relayed.GetAnswer(), nil
}

// Query asks a node's agent, at whichever member it is connected.
func (s *Service) Query(ctx context.Context, query *pb.FileQuery) (answer *pb.FileAnswer, err error) {
	node := query.GetNode()
	err = s.queries.with(ctx, func() error {
		s.mu.Lock()
		route, known := s.routes[node]
		s.mu.Unlock()
		if known {
			if answer, err = s.askWarily(ctx, route, query); !isAway(err) {
				return err
			}
		}
		if route, err = s.search(ctx, node); err == nil {
			answer, err = s.askWarily(ctx, route, query)
		}
		return err
	})
	return answer, err
}

func isAway(err error) bool { return pb.AsError(err).GetCode() == pb.Code_CODE_NODE_AWAY }

// askWarily tells a slow disk from a machine that has gone silent.
func (s *Service) askWarily(ctx context.Context, via Member, query *pb.FileQuery) (*pb.FileAnswer, error) {
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	go func() {
		for wake.After(ctx, doubtAfter) && s.ping(via, query.GetNode()) {
		}
		giveUp()
	}()
	return s.askVia(ctx, via, query)
}

// ping outlasts its caller, so that the transport gives up a connection that is silent.
func (s *Service) ping(via Member, node string) bool {
	_, err := s.askVia(s.ctx, via, &pb.FileQuery{Node: node})
	return !isAway(err)
}

func (s *Service) askVia(ctx context.Context, via Member, query *pb.FileQuery) (*pb.FileAnswer, error) {
	if self, _ := s.cluster.Members(); via.ID == self.ID {
		return s.askAgent(ctx, query)
	}
	answer, err := s.call(ctx, via, &peerpb.FilesCall{Call: &peerpb.FilesCall_AskAgent{AskAgent: query}}, patienceFor(query)+hopPatience)
	if err != nil && pb.AsError(err) == nil {
		return nil, away(query.GetNode())
	}
	return answer, err
}

// search takes the word of the agent itself, since a member can hold a
// connection that the agent has long given up.
func (s *Service) search(ctx context.Context, node string) (Member, error) {
	s.mu.Lock()
	delete(s.routes, node)
	s.mu.Unlock()
	self, peers := s.cluster.Members()
	members := append([]Member{self}, peers...)
	found := make(chan *Member, len(members))
	for _, member := range members {
		go func() {
			if s.ping(member, node) {
				found <- &member
			} else {
				found <- nil
			}
		}()
	}
	for range members {
		select {
		case member := <-found:
			if member != nil {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.routes[node] = *member
				return *member, nil
			}
		case <-ctx.Done():
			return Member{}, context.Cause(ctx)
		}
	}
	return Member{}, away(node)
}
