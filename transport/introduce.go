package transport

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/transport/greeting"
)

// reminderInterval is how often a founder logs whom it awaits.
const reminderInterval = 5 * time.Second

// introduce gives the other voters the chance to disown this member's directory before it votes.
func (t *Transport) introduce() {
	defer close(t.introduced)
	if t.config.Found == nil {
		t.greet(t.Roster().Voters)
	} else if t.awaitFounders() {
		t.config.Found()
	}
}

// greet returns the members that gave no answer.
func (t *Transport) greet(members []Member) []Member {
	var answered sync.Map
	var calls sync.WaitGroup
	for _, member := range members {
		calls.Go(func() {
			if _, err := t.Standing(t.ctx, member.ID); err == nil {
				answered.Store(member.ID, nil)
			}
		})
	}
	calls.Wait()
	return slices.DeleteFunc(slices.Clone(members), func(m Member) bool {
		_, found := answered.Load(m.ID)
		return found
	})
}

// awaitFounders reports whether a new cluster may be formed. A new directory cannot tell
// a first start from a wiped disk, and any one of the other members may be the only one
// that can, so all must answer. If there are none, former peers are given time to call.
func (t *Transport) awaitFounders() bool {
	awaited := t.Roster().Voters
	if len(awaited) == 0 {
		// This outlasts one dial of a former peer's that began while this host was down.
		listenTime := t.config.controlTimeout() + 5*redialPause
		return t.config.Unprecedented || len(t.config.Listeners) == 0 || wake.After(t.ctx, listenTime)
	}
	defer t.awaited.Store(nil)
	for remindAt := time.Now().Add(time.Second); ; {
		silent := t.greet(awaited)
		if len(silent) == 0 {
			return t.ctx.Err() == nil
		}
		awaited = silent
		t.awaited.Store(&silent)
		// Entries past the first come from a leader, so the cluster has formed and has accepted this directory.
		if !wake.After(t.ctx, redialPause) || t.raft.LastIndex() > 1 {
			return false
		}
		if time.Now().After(remindAt) {
			t.config.Logger.Warn("a new cluster forms only once every initial member has answered", "awaiting", awaited)
			remindAt = time.Now().Add(reminderInterval)
		}
	}
}

// Awaited returns the initial members that must answer before this one helps to form a cluster.
func (t *Transport) Awaited() []Member {
	if awaited := t.awaited.Load(); awaited != nil {
		return *awaited
	}
	return nil
}

// Introduced reports whether this member may vote.
func (t *Transport) Introduced() bool { return wake.Closed(t.introduced) }

// mayVote waits as long as one round of greetings can take.
func (t *Transport) mayVote() error {
	select {
	case <-t.introduced:
	case <-t.ctx.Done():
	case <-time.After(t.config.controlTimeout()):
		return errors.New("the member awaits the other initial members")
	}
	return t.ctx.Err()
}

// heedFormerPeer is for a caller whose certificate is the CA's but names no host that
// this member knows. That is how members that joined later look to a wiped founder.
func (t *Transport) heedFormerPeer(hello greeting.Hello) {
	founding := t.config.Found != nil && !t.Introduced()
	meant := hello.Cluster == t.config.Cluster && hello.To == t.config.Self.ID
	if founding && meant && t.config.Guard.checksHosts() && !sameDisk(hello.ToDisk, t.config.Self.Disk) {
		t.disown(errOtherDisk)
	}
}
