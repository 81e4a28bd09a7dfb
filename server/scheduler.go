package server

import (
	"context"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// schedule places jobs for as long as this member leads. Safety does not rest on
// its being the only one to: Apply checks every plan.
func (s *Server) schedule(ctx context.Context, o *office) {
	select {
	case <-o.established:
	case <-ctx.Done():
		return
	}
	changed, unsubscribe := s.hub.Subscribe(fsm.PlanTopic)
	defer unsubscribe()
	for changed.Raise(); changed.Wait(ctx); {
		began := time.Now()
		plan := s.machine.Plan()
		took := time.Since(began)
		s.jobMetrics.passes.Observe(took.Seconds())
		if plan != nil && !s.commitPlan(ctx, plan) {
			changed.Raise()
			wake.After(ctx, retryPause)
		}
		if rest := planPeriod(took) - time.Since(began); rest > time.Millisecond {
			wake.After(ctx, rest)
		}
	}
}

// planPeriod is the least time from one pass to the next. However fast jobs arrive,
// planning gets a twentieth of one core, so that it is seldom in a key operation's
// way. Where that would hold jobs up for long, it gets up to half.
func planPeriod(took time.Duration) time.Duration {
	return min(20*took, 2*took+100*time.Millisecond)
}

// announceGuard keeps a job from slipping in ahead of the publication of a member that has just started.
func (s *Server) announceGuard(ctx context.Context, call *pb.Call) {
	if s.config.GuardsJobs && call.GetRequest().GetJobCommand() != nil && !s.machine.AuthEnabled() {
		s.proposals.add(ctx, s.publication(), func(*pb.Reply) {})
	}
}

// commitPlan reports whether the plan has been applied here, so that the next sees its effects.
func (s *Server) commitPlan(ctx context.Context, plan *logpb.Plan) bool {
	replies := make(chan *pb.Reply, 1)
	s.proposals.add(ctx, &logpb.Command{Body: &logpb.Command_Plan{Plan: plan}}, func(reply *pb.Reply) { replies <- reply })
	select {
	case reply := <-replies:
		return reply.GetError() == nil
	case <-ctx.Done():
		return false
	}
}
