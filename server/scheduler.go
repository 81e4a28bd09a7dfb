package server

import (
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	"github.com/muster/muster/server/consensus"
)

// schedule places jobs while this member leads. Safety does not rest on its being the only one:
// Apply checks every plan.
func (s *Server) schedule(l *consensus.Leadership) {
	ctx := l.Context
	changed, unsubscribe := s.hub.Subscribe(fsm.PlanTopic)
	defer unsubscribe()
	for changed.Raise(); changed.Wait(ctx); {
		began := time.Now()
		plan := s.machine.Plan()
		took := time.Since(began)
		s.metrics.planSeconds.Observe(took.Seconds())
		// The plan is applied here before the next is made, so that the next sees its effects.
		if plan != nil && !s.proposals.commit(ctx, &logpb.Command{Body: &logpb.Command_Plan{Plan: plan}}) {
			changed.Raise()
			wake.After(ctx, consensus.RetryPause)
		}
		if rest := planPeriod(took) - time.Since(began); rest > time.Millisecond {
			wake.After(ctx, rest)
		}
	}
}

// planPeriod is the least time from one pass to the next. However fast jobs arrive, planning gets a twentieth of one
// core, so that it is seldom in a key operation's way. Where that would hold jobs up for long, it gets up to half.
func planPeriod(took time.Duration) time.Duration {
	return min(20*took, 2*took+100*time.Millisecond)
}
