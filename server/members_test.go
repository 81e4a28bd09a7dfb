package server

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/testkit/certstest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
)

const (
	addVoter   = pb.MemberChange_KIND_ADD
	addLearner = pb.MemberChange_KIND_ADD_LEARNER
	promote    = pb.MemberChange_KIND_PROMOTE
	remove     = pb.MemberChange_KIND_REMOVE
	update     = pb.MemberChange_KIND_UPDATE
	moveLeader = pb.MemberChange_KIND_MOVE_LEADER
)

func changeOf(kind pb.MemberChange_Kind, id uint64, urls ...string) *pb.Request {
	return &pb.Request{Body: &pb.Request_ChangeMembers{ChangeMembers: &pb.MemberChange{Kind: kind, Id: id,
		PeerUrls: urls}}}
}

func (c *testCluster) id(i int) uint64 { return c.members[i].node.Self().ID }

// addMember adds a member through another, and leaves it to be started.
func (c *testCluster) addMember(via int, kind pb.MemberChange_Kind) (i int, id uint64) {
	i, id = len(c.members), rand.Uint64()
	socket, url := c.newSocket()
	config := c.configs[via]
	config.Name, config.DataDir, config.Existing = fmt.Sprint("m", i), c.t.TempDir(), true
	config.InitialCluster = append(slices.Clone(c.configs[i-1].InitialCluster),
		Peer{Name: config.Name, URLs: []string{url}})
	config.ClientURLs = []string{"http://" + config.Name + ":2379"}
	config.Logger = hclog.New(&hclog.LoggerOptions{Name: config.Name, Output: c.t.Output()})
	c.configs, c.sockets, c.members = append(c.configs, config), append(c.sockets, socket), append(c.members, nil)
	c.t.Cleanup(func() { c.stop(i) })
	c.persist(via, changeOf(kind, id, url))
	return i, id
}

// settle waits until every running member has applied that all have started, and none is left to promote.
func (c *testCluster) settle() {
	c.t.Helper()
	require.Eventually(c.t, func() bool {
		return !slices.ContainsFunc(c.members, func(s *Server) bool {
			return s != nil && (!s.node.CatchUp(c.ctx, c.ctx) || slices.ContainsFunc(s.node.Roster().Members,
				func(m consensus.Member) bool { return m.DataDirID == 0 || m.AutoPromote }))
		})
	}, testTimeout, testPoll)
}

func (c *testCluster) refused(via int, req *pb.Request, code pb.Code, reason string) {
	c.t.Helper()
	_, err := c.members[via].Do(c.ctx, req)
	require.ErrorContains(c.t, err, reason)
	require.Equal(c.t, code, pb.AsError(err).GetCode())
}

func (c *testCluster) stops(i int, reason string) {
	c.t.Helper()
	select {
	case err := <-c.members[i].Failed():
		require.ErrorContains(c.t, err, reason)
	case <-c.ctx.Done():
		c.t.Fatalf("m%d did not stop", i)
	}
	c.stop(i)
}

func TestEveryMemberIsReplacedLeaderFirst(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3, func(config *Config) { config.SnapshotCount = 8 })
		for range 40 { // so that newcomers begin with a snapshot
			c.persist(0, add("n"))
		}
		first := c.leader()
		for _, old := range []int{first, (first + 1) % 3, (first + 2) % 3} {
			fresh, _ := c.addMember(old, addVoter)
			c.start(fresh)
			c.settle()
			id := c.id(old)
			require.Len(t, c.persist(fresh, changeOf(remove, id)).GetMembers().GetMembers(), 3)
			c.stops(old, "was removed from the cluster")
			c.persist(fresh, changeOf(remove, id)) // a repeat does no harm
			c.persist(fresh, add("n"))
		}
		for i := 3; i < 6; i++ {
			c.stop(i)
		}
		c.start(3)
		c.start(4)
		c.persist(3, get("n"))
		require.Equal(t, "43", c.value(3, "n"))
		require.ElementsMatch(t, []string{"http://m3:2379", "http://m4:2379", "http://m5:2379"},
			c.members[3].Directory().GetVoterUrls())
		require.Len(t, c.members[3].machine.Status().GetMembers(), 3, "what the removed had published is kept")
	})
}

func TestALearnerWaitsForPromotionAndCountsInNoMajority(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 2)
		learner, id := c.addMember(0, addLearner)
		c.refused(0, changeOf(promote, id), pb.Code_CODE_BEHIND, "has not caught up")
		c.start(learner)
		c.settle()
		c.persist(learner, put("k", []byte("v")))
		require.Equal(t, "v", c.value(learner, "k"))
		c.refused(0, changeOf(moveLeader, id), pb.Code_CODE_INVALID, "is a learner")

		leader := c.leader()
		term := c.members[leader].node.Term()
		c.stop(1 - leader)
		// Until its lease runs out, only the count of confirmations keeps the leader from answering.
		for _, i := range []int{leader, learner} {
			ctx, cancel := context.WithTimeout(c.ctx, 100*time.Millisecond)
			require.False(t, c.members[i].node.CatchUp(ctx, ctx))
			cancel()
		}
		require.Eventually(t, func() bool {
			return c.members[leader].node.Status().GetLeaderless() && c.members[learner].node.Status().GetLeaderless()
		}, testTimeout, testPoll)
		for _, i := range []int{leader, learner} {
			require.Equal(t, term, c.members[i].node.Term(), "m%d campaigned", i)
		}

		c.start(1 - leader)
		c.settle()
		require.True(t, c.members[learner].node.Roster().Size() == 2, "the learner promoted itself")
		c.persist(learner, changeOf(promote, id))
		require.Equal(t, id, c.persist(0, changeOf(moveLeader, id)).GetMembers().GetLeaderId())
	})
}

func TestChangesThatWouldLoseTheQuorumAreRefused(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3)
		c.settle()
		leader := c.leader()
		up, down := (leader+1)%3, (leader+2)%3
		away, taken := c.id(down), c.configs[0].InitialCluster[up].URLs[0]
		c.stop(down)
		c.refused(up, changeOf(remove, c.id(up)), pb.Code_CODE_UNSAFE,
			fmt.Sprintf("2 of 2 voters must be up, and 1 would be; m%d is not up", down))
		c.refused(up, changeOf(remove, c.id(leader)), pb.Code_CODE_UNSAFE, "would lose the quorum")
		c.refused(up, changeOf(update, c.id(up), "http://127.0.0.1:1"), pb.Code_CODE_UNSAFE, "would lose the quorum")
		c.refused(up, changeOf(moveLeader, away), pb.Code_CODE_UNSAFE, "is not up")
		c.refused(up, changeOf(addVoter, 1, taken), pb.Code_CODE_CONFLICT, "is already at")
		c.refused(up, changeOf(addVoter, 1, "127.0.0.1:1"), pb.Code_CODE_INVALID, "is not of the form")
		c.refused(up, changeOf(promote, 1), pb.Code_CODE_NOT_FOUND, "no member")

		c.persist(up, changeOf(remove, away))
		c.start(down)
		c.stops(down, "was removed from the cluster")
		c.persist(leader, changeOf(remove, c.id(up)))
		c.stops(up, "was removed from the cluster")
		c.refused(leader, changeOf(remove, c.id(leader)), pb.Code_CODE_UNSAFE, "the only one that votes")
	})
}

// loseACampaign has both followers campaign at once, until one takes the other's entries as a candidate.
func (c *testCluster) loseACampaign() (loser int) {
	c.t.Helper()
	for {
		leader := c.leader()
		c.requireSameState() // A candidate whose log is behind would not get the leader's vote.
		var campaigns sync.WaitGroup
		for _, i := range []int{(leader + 1) % 3, (leader + 2) % 3} {
			campaigns.Go(func() { assert.NoError(c.t, c.members[i].node.Campaign()) })
		}
		campaigns.Wait()
		time.Sleep(time.Millisecond) // The requests for votes must reach the leader before its log grows.
		c.persist(leader, add("n"))
		if loser = slices.IndexFunc(c.members, func(s *Server) bool {
			status := s.node.Status()
			return !status.GetLeading() && !status.GetCanCampaign() // as only a candidate is, of those that are healthy
		}); loser >= 0 {
			return loser
		}
	}
}

func TestAMemberThatLostACampaignCountsAsUp(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3)
		c.settle()
		for range 3 { // how long it stays a candidate is random
			loser := c.loseACampaign()
			list := c.persist(loser, changeOf(moveLeader, c.id(loser))).GetMembers()
			require.Equal(t, c.id(loser), list.GetLeaderId())
		}
		loser := c.loseACampaign()
		require.Len(t, c.persist(loser, changeOf(remove, c.id((loser+1)%3))).GetMembers().GetMembers(), 2)
	})
}

func TestSnapshotsSucceedWhileTheMembersChange(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1, func(config *Config) {
		config.Logger = hclog.New(&hclog.LoggerOptions{Output: t.Output(),
			Exclude: func(level hclog.Level, message string, _ ...any) bool {
				assert.False(t, level == hclog.Error && strings.Contains(message, "take snapshot"),
					"logged as an error: %s", message)
				return false
			}})
	})
	c.persist(0, put("k", nil))
	changing, done := context.WithCancel(c.ctx)
	var snapshots sync.WaitGroup
	defer snapshots.Wait()
	defer done()
	snapshots.Go(func() {
		for changing.Err() == nil && !t.Failed() {
			assert.NoError(t, c.members[0].TakeSnapshot())
		}
	})
	_, url := c.newSocket()
	for id := range uint64(100) {
		c.persist(0, changeOf(addLearner, id+1, url))
		c.persist(0, changeOf(remove, id+1))
	}
}

func TestAMemberMovesToAnotherAddress(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3)
		c.settle()
		moved := c.leader()
		other := (moved + 1) % 3
		socket, url := c.newSocket()
		c.persist(other, changeOf(update, c.id(moved), url))
		c.stop(moved)
		c.sockets[moved] = socket
		c.start(moved)
		c.persist(moved, add("n"))
		c.requireSameState()
	})
}

func TestWipedMembersTakeNoPart(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3)
		c.persist(0, put("k", []byte("v")))
		c.settle()
		c.stop(2)
		c.configs[2].DataDir = t.TempDir()
		joining := c.configs[2]
		joining.Existing = true
		_, err := Start(c.ctx, joining)
		require.ErrorContains(t, err, "'muster member remove m2'")

		// Two of them would be a majority.
		c.stop(1)
		c.configs[1].DataDir = t.TempDir()
		wiped := []*Server{c.start(1), c.start(2)}
		for i, s := range wiped {
			c.stops(i+1, "cannot take part under its old identity")
			require.Zero(t, s.node.LastIndex(), "it took an entry")
		}
	})
}

func TestAMemberThatMissedAChangeStillVotesForTheNewcomer(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3)
		c.settle()
		c.stop(2)
		fresh, id := c.addMember(0, addVoter)
		c.start(fresh)
		c.settle()
		c.persist(0, changeOf(remove, c.id(1)))
		c.stop(1)
		c.persist(0, changeOf(moveLeader, id))
		c.persist(0, put("k", []byte("v")))
		c.stop(0)
		c.stop(fresh)

		// m2 knows of no m3, which alone has the whole log.
		c.start(2)
		c.start(fresh)
		c.persist(2, get("k"))
		require.Equal(t, "v", c.value(2, "k"))
	})
}

func TestAJoinerIsToldWhatIsWrong(t *testing.T) {
	list := &pb.MemberList{Members: []*pb.Member{
		{Id: 1, Name: "a", PeerUrls: []string{"http://a:1"}, Started: true},
		{Id: 2, Name: "b", PeerUrls: []string{"http://b:1"}},
		{Id: 3, PeerUrls: []string{"http://c:1"}},
	}}
	for _, test := range [][3]string{
		{"a", "http://a:1", "has run before"},
		{"x", "http://b:1", `was added as "b"`},
		{"a", "http://c:1", "member a is not at http://c:1"},
		{"d", "http://d:1", "'muster member add d --peer-urls http://d:1'"},
	} {
		self, err := consensus.ParseMember(0, test[0], []string{test[1]})
		require.NoError(t, err)
		_, err = identityIn(list, self)
		require.ErrorContains(t, err, test[2])
	}
}

func TestRemovedMembersOnNewDirectoriesTakeNoPart(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3)
		c.persist(0, put("k", []byte("v")))
		fresh, _ := c.addMember(2, addVoter)
		c.start(fresh)
		c.settle()
		for _, old := range []int{1, 2} {
			c.persist(0, changeOf(remove, c.id(old)))
			c.stop(old)
			c.configs[old].DataDir = t.TempDir()
		}
		// They are a majority of the cluster that their flags describe, and no leader can say otherwise.
		c.stop(fresh)
		require.Eventually(t, func() bool { return c.members[0].node.Leadership().Leader == 0 }, testTimeout, testPoll)
		c.start(1)
		c.start(2)
		c.stops(1, "'muster member add")
		c.stops(2, "'muster member add")
		c.start(fresh)
		c.persist(0, get("k"))
		require.Equal(t, "v", c.value(0, "k"))
	})
}

func TestARemovedMemberStopsThoughItsCertificateIsRefused(t *testing.T) {
	t.Parallel()
	ca := certstest.NewCA(t)
	c := startCluster(t, 3, func(config *Config) {
		urls, host := config.InitialCluster[2].URLs, "127.0.0.1"
		urls[0] = strings.Replace(urls[0], host, "localhost", 1)
		if config.Name == "m2" {
			host = "localhost"
		}
		pair := ca.Issue(config.Name, host)
		var err error
		config.PeerGuard.TLS, err = certs.NewServer(certs.ServerOptions{CertFile: pair.CertFile, KeyFile: pair.KeyFile,
			CAFile: ca.File}, config.Logger)
		require.NoError(t, err)
	})
	c.settle()
	id := c.id(2)
	c.stop(2)
	c.persist(0, changeOf(remove, id))
	c.settle()
	c.start(2)
	c.stops(2, "was removed from the cluster")
}
