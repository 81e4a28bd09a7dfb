package consensus

import (
	"context"
	"time"

	"github.com/hashicorp/raft"
)

// TransferTimeout is how long a leadership transfer may take, on fast machines.
const TransferTimeout = 2 * time.Second

// Leadership is a stretch of time in which this member's view of who leads stays the same.
// It may lag behind raft, so nothing rests on it for safety.
type Leadership struct {
	Term uint64
	// Leader is zero if there is none. Local says that it is this member.
	Leader uint64
	Local  bool
	// Context ends after the next Leadership is in place.
	Context context.Context

	end         context.CancelFunc
	began       time.Time
	established chan struct{}
}

// Establish lets the leader confirm reads. Call it once, after an entry of this term
// has been applied. Only then is the commit index known to be current.
func (l *Leadership) Establish() { close(l.established) }

func (n *Node) newLeadership(term, leader uint64) *Leadership {
	l := &Leadership{Term: term, Leader: leader, began: time.Now(), established: make(chan struct{})}
	l.Local = leader != 0 && leader == n.self.ID
	l.Context, l.end = context.WithCancel(n.ctx)
	return l
}

// Leadership returns the present one.
func (n *Node) Leadership() *Leadership { return n.leadership.Load() }

// AwaitLeader returns a Leadership that has a leader, or nil once the Node stops.
func (n *Node) AwaitLeader() *Leadership {
	for n.ctx.Err() == nil {
		l := n.Leadership()
		if l.Leader != 0 {
			return l
		}
		<-l.Context.Done()
	}
	return nil
}

func (n *Node) trackLeadership() {
	// Observations only prompt a fresh look, so dropping those that find one waiting is fine.
	observations := make(chan raft.Observation, 1)
	n.raft.RegisterObserver(raft.NewObserver(observations, false, func(o *raft.Observation) bool {
		_, ok := o.Data.(raft.LeaderObservation)
		return ok
	}))
	for {
		_, id := n.raft.LeaderWithID()
		n.setLeader(n.raft.CurrentTerm(), memberID(id))
		select {
		case <-observations:
		case <-n.ctx.Done():
			return
		}
	}
}

func (n *Node) setLeader(term, leader uint64) {
	last := n.Leadership()
	if leader == last.Leader && (term == last.Term || leader == 0) {
		return
	}
	next := n.newLeadership(term, leader)
	if next.Local {
		n.callbacks.Lead(next)
	}
	n.leadership.Store(next)
	last.end()
	if leader == 0 {
		n.logger.Info("no leader", "term", term)
	} else {
		member, _ := n.LatestRoster().Find(leader)
		n.logger.Info("leader elected", "leader", member.String(), "term", term)
		n.metrics.leaderChanges.Inc()
	}
}

// TransferLeadership reports false if ctx ended before another member led. It may
// take several attempts, since raft's candidates ignore the order to campaign.
func (n *Node) TransferLeadership(ctx context.Context) bool {
	for ctx.Err() == nil {
		l := n.Leadership()
		if l.Leader != 0 && !l.Local {
			return true
		}
		if l.Local {
			if target := n.transferTarget(ctx); target != nil {
				n.TransferTo(*target)
			} else if len(n.unreachableVoters()) == len(n.Roster().Voters) {
				return true // there is nobody to transfer to
			}
		}
		select {
		case <-l.Context.Done():
		case <-time.After(n.ElectionTimeout() / 2):
		case <-ctx.Done():
		}
	}
	return false
}

// TransferTo makes one attempt to have a member lead, and does not wait for the outcome.
func (n *Node) TransferTo(target Member) {
	n.logger.Info("handing leadership over", "to", target.String())
	n.raft.LeadershipTransferToServer(serverID(target.ID), target.address()) // the future can hang
}

// transferTarget returns the voter with the longest log among those that can campaign, or nil.
func (n *Node) transferTarget(ctx context.Context) (target *Member) {
	var longest uint64
	for member, status := range n.Poll(ctx, n.Roster().Voters, TransferTimeout/4) {
		if status.GetCanCampaign() && (target == nil || status.GetLastIndex() > longest) {
			target, longest = &member, status.GetLastIndex()
		}
	}
	return target
}
