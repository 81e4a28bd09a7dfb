package consensus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport"
	"github.com/muster/muster/transport/greeting"
)

// Raft assumes that a member never forgets its votes or the entries that it has acknowledged. This file expels a
// member that has, and one that was removed.
//
//   - A wiped member has a new data directory. Each greeting names the caller's directory and the one that it expects
//     the other to have, and either end refuses a mismatch.
//   - A member on an old copy of its directory cannot tell by itself. So every member remembers how far each other's
//     log has reached, and says so in each call and reply. Only committed entries count: no leader ever cuts those.
//   - A removed member just stops hearing from the leader, so a member without a leader asks whether it was removed.

// admission is the state of this member's right to take part.
type admission struct {
	// founding is set for an initial member that has yet to take part in a cluster.
	founding bool
	// awaited are the initial members that a founding member has yet to hear from.
	awaited atomic.Pointer[[]Member]
	// greeted is closed once this member may vote.
	greeted chan struct{}
	// unconfirmedPeers are members that the roster may be too old to hold, until this
	// member next finds itself a voter in a new one. Their hosts' certificates are accepted.
	unconfirmedPeers atomic.Pointer[[]Member]
	// savedReached is what reachedIndexes returned before this member last stopped.
	savedReached map[uint64]uint64
	// leaderless wakes watchRemoval.
	leaderless wake.Signal
}

// expel ends this member's part in the cluster.
func (n *Node) expel(cause error) {
	n.disconnect()
	n.callbacks.Expelled(cause)
}

// greetOrFound gives the other voters the chance to refuse this member's directory before it votes.
func (n *Node) greetOrFound() {
	defer close(n.admission.greeted)
	if !n.admission.founding {
		n.greet(n.Roster().Voters)
	} else if n.awaitFounders() {
		// Raft refuses if the entry is there, or a leader has spoken and will send it. The disk reports its failures.
		_ = n.raft.BootstrapCluster(configurationOf(n.initial)).Error()
	}
}

// greet returns the members that gave no answer.
func (n *Node) greet(members []Member) (silent []Member) {
	silent = slices.Clone(members)
	for member := range n.Poll(n.connected, members, 2*n.config.controlTimeout()) { // each call times out before that
		silent = slices.DeleteFunc(silent, func(m Member) bool { return m.ID == member.ID })
	}
	return silent
}

// awaitFounders reports whether a new cluster may be formed. A new directory cannot tell a first start from a wiped
// disk, and any one of the other members may be the only one that can, so all must answer. If there are no others,
// former peers are given time to call.
func (n *Node) awaitFounders() bool {
	awaited := n.Roster().Voters
	if len(awaited) == 0 {
		// This outlasts one dial of a former peer's that began while this host was down.
		listenTime := n.config.controlTimeout() + 5*redialPause
		return n.config.NeverRan || len(n.config.Network.Listeners) == 0 || wake.After(n.connected, listenTime)
	}
	defer n.admission.awaited.Store(nil)
	for logAt := time.Now().Add(time.Second); ; {
		if awaited = n.greet(awaited); len(awaited) == 0 {
			return n.connected.Err() == nil
		}
		n.admission.awaited.Store(new(awaited))
		// Entries past the first come from a leader, so the cluster has formed and has accepted this directory.
		if !wake.After(n.connected, redialPause) || n.raft.LastIndex() > 1 {
			return false
		}
		if time.Now().After(logAt) {
			n.logger.Warn("a new cluster forms only once every initial member has answered", "awaiting", awaited)
			logAt = time.Now().Add(5 * time.Second)
		}
	}
}

// awaitRightToVote waits as long as one round of greetings can take.
func (n *Node) awaitRightToVote() error {
	select {
	case <-n.admission.greeted:
	case <-n.connected.Done():
	case <-time.After(n.config.controlTimeout()):
		return errors.New("the member awaits the other initial members")
	}
	return n.connected.Err()
}

func sameDataDir(recorded, actual uint64) bool { return recorded == 0 || recorded == actual }

func (r receiver) MemberAddrs() (addrs []string) {
	for _, member := range slices.Concat(r.LatestRoster().Members, *r.admission.unconfirmedPeers.Load()) {
		addrs = append(addrs, member.Addrs...)
	}
	return addrs
}

func (r receiver) Admit(hello greeting.Hello) error {
	if !sameDataDir(hello.ToDataDir, r.self.DataDirID) {
		r.expel(transport.ErrOtherDataDir)
		return fmt.Errorf("%s has lost its data directory", r.self)
	}
	// A caller that is not in the roster may be a member that we have yet to hear of.
	roster := r.LatestRoster()
	caller, isMember := roster.Find(hello.From)
	if !sameDataDir(caller.DataDirID, hello.FromDataDir) {
		return transport.ErrOtherDataDir
	}
	// The record of a directory is removed with its member, so removed members could start again on new ones, elect
	// each other and overwrite this one's log. They are known by being in our identity but not in a later roster.
	// A removal that has not committed could be undone by the caller as leader, but then it would know our directory.
	self, _ := roster.Find(r.self.ID)
	if _, was := findMember(r.initial, hello.From); was && !isMember && self.DataDirID != 0 && hello.ToDataDir == 0 {
		return transport.ErrRemoved
	}
	return nil
}

func (r receiver) UnknownHost(hello greeting.Hello) (removed bool) {
	// This is how members that joined later look to a wiped founder.
	if r.admission.founding && !wake.Closed(r.admission.greeted) && !sameDataDir(hello.ToDataDir, r.self.DataDirID) {
		r.expel(transport.ErrOtherDataDir)
	}
	if transport.Lane(hello.Lane) != transport.LaneMembers {
		return false
	}
	// Only the leader can tell a removed member from a new one.
	ctx, cancel := context.WithTimeout(r.connected, r.config.controlTimeout()/2)
	defer cancel()
	list, err := r.ChangeMembers(ctx, nil)
	return err == nil && !isListed(list, hello.From)
}

func isListed(list *pb.MemberList, id uint64) bool {
	return slices.ContainsFunc(list.GetMembers(), func(m *pb.Member) bool { return m.GetId() == id })
}

// watchRemoval believes any leader's list: ids are never used twice, and a member
// learns its own only once that has committed.
func (n *Node) watchRemoval() {
	for n.admission.leaderless.Wait(n.connected) {
		ctx, cancel := context.WithCancel(n.connected)
		ask := func(peer Member) (*pb.MemberList, error) { return n.askForMembers(ctx, peer.ID, nil) }
		for _, list := range wake.AskAll(ctx, n.LatestRoster().Peers, StallTimeout, ask) {
			if !isListed(list, n.self.ID) {
				n.callbacks.Expelled(transport.ErrRemoved)
			}
			break
		}
		cancel()
		wake.After(n.connected, 250*time.Millisecond)
	}
}

// checkReached must come before a message is acted on.
func (n *Node) checkReached(from uint64, message *peerpb.Message) error {
	reached := message.GetReachedIndex()
	if reached == 0 {
		return nil
	}
	if last := n.raft.LastIndex(); last < reached {
		witness, _ := n.Roster().Find(from)
		err := fmt.Errorf("its log ends at entry %d, but member %s knows that it had reached entry %d",
			last, witness, reached)
		n.expel(err)
		return err
	}
	return nil
}

// reachedIndexes returns, by member id, a committed index that each peer's log is known to have reached.
func (n *Node) reachedIndexes() map[uint64]uint64 {
	reached := map[uint64]uint64{}
	for id, p := range n.Roster().peers {
		reached[id] = p.reached.Load()
	}
	return reached
}

func (n *Node) reachedBy(id uint64) uint64 {
	if p := n.Roster().peers[id]; p != nil {
		return p.reached.Load()
	}
	return 0
}

func (p *peer) noteReached(index uint64) {
	for known := p.reached.Load(); index > known && !p.reached.CompareAndSwap(known, index); {
		known = p.reached.Load()
	}
}

// noteMatch takes the last index that the peer has acknowledged, with the term in which this member leads.
func (p *peer) noteMatch(acknowledged position) {
	p.matched.Store(&acknowledged)
	p.noteCommittedMatch()
}

// noteCommittedMatch lets a leader know of each write that the peer helped to commit, before it is acknowledged.
func (p *peer) noteCommittedMatch() {
	matched, committed := p.matched.Load(), p.committed.Load()
	if matched != nil && matched.term == committed.GetTerm() {
		p.noteReached(min(matched.index, committed.GetIndex()))
	}
}
