package membership

import (
	"context"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

// holdPeriod is how often a node whose ranks are saving asks the next round to wait. The cluster waits a minute.
const holdPeriod = 20 * time.Second

// KeepStore keeps the next round from forming, which would close this round's store, until release is called.
// Call it as the ranks are told to stop.
func (r *Round) KeepStore() (release func()) {
	r.saving.Store(true)
	return func() { r.saving.Store(false) }
}

// AwaitLeavers blocks while a node that ended the round by leaving is still stopping its ranks. This node's ranks may
// be saving together with those, so their own grace period should begin only afterwards.
func (r *Round) AwaitLeavers(ctx context.Context) {
	if wake.Closed(r.ended) && r.peerLeaving {
		select {
		case <-r.leaversGone:
		case <-ctx.Done():
		}
	}
}

// holdNextRound asks the next round to wait for this node, and asks again for as long as its ranks are saving.
// It returns when holding ends.
func (r *Round) holdNextRound(holding context.Context, leaversGone func()) error {
	n := r.node
	err := n.askToWait(n.life)
	for err == nil && holding.Err() == nil {
		pause, cancel := context.WithTimeout(holding, min(holdPeriod, n.cfg.JoinTimeout/3))
		if n.view.GetLeaving() && !n.leaseLost() {
			err = n.await(n.life, pause.Done())
		} else {
			leaversGone()
			<-pause.Done()
		}
		cancel()
		if err == nil && r.saving.Load() {
			err = n.askToWait(n.life)
		}
	}
	return err
}
