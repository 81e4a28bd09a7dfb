package clustertest

import (
	"context"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/chaos"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/chaos/schedule"
	"github.com/muster/muster/internal/tools/chaos/workload"
	pb "github.com/muster/muster/proto/muster/v1"
)

// unfailing fails the test if a call goes unanswered. Workloads give up on some
// calls on purpose, so all but waits get the test's own patience instead.
type unfailing struct {
	*client.Client
	t     *testing.T
	calls *atomic.Int64
}

func (u unfailing) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	waits := req.GetWait() != nil || req.GetRendezvousQuery() != nil || req.GetRendezvousCommand().GetArrive() != nil
	if !waits {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(u.t.Context(), patience)
		defer cancel()
	}
	response, err := u.Client.Do(ctx, req)
	gaveUp := waits && ctx.Err() != nil
	if o := (check.Operation{Request: req, Response: response, Err: err}); o.Outcome() != check.Answered && !gaveUp {
		u.t.Errorf("a call failed: %v", err)
	}
	u.calls.Add(1)
	return response, err
}

// underLoad runs every workload through Go clients of the present members, while
// operate does its work and calls progress between its steps.
func (c *cluster) underLoad(operate func(progress func())) {
	t, calls := c.t, new(atomic.Int64)
	var clients []driver.Client
	for range 3 {
		clients = append(clients, driver.Client{Protocol: driver.Native, Route: "to any member", Store: unfailing{c.client(), t, calls}})
	}
	load, err := workload.Start(t.Context(), workload.Config{Clients: clients, Seed: 1})
	require.NoError(t, err)
	defer func() {
		history, err := load.Finish(patient(t))
		require.NoError(t, err)
		for _, finding := range load.Judge(history, patience) {
			assert.Equal(t, check.Pass, check.Worst([]check.Finding{finding}), finding)
		}
		t.Logf("%d calls", calls.Load())
	}()
	progress := func() {
		enough := load.Writes() + 400
		require.NoError(t, load.AwaitService(patient(t)))
		eventually(t, "writes go on", func() bool { return load.Writes() >= enough })
	}
	progress()
	operate(progress)
	eventually(t, "there is enough to judge", load.HasEnough)
}

func TestEveryMemberIsReplacedUnderLoad(t *testing.T) {
	t.Parallel()
	needs.Long(t)
	c := startCluster(t, 3, "--snapshot-count=100")
	torch, _ := c.startProxy("--namespace=job", "--torch")
	rank := dialTorch(t, torch)
	c.underLoad(func(progress func()) {
		for _, old := range slices.Clone(c.Members) {
			fresh, err := c.NewMember()
			require.NoError(t, err)
			require.NoError(t, c.Rejoin(patient(t), fresh))
			_, err = c.client().MoveLeader(patient(t), old.ID()) // the hardest to remove
			require.NoError(t, err)
			progress()
			require.NoError(t, c.Remove(patient(t), old))
			require.NoError(t, c.Forget(old))
			progress()
		}
	})
	// The proxy too was given none of the members that there are now.
	sum, err := rank.Add("n", 1)
	require.NoError(t, err)
	require.EqualValues(t, 1, sum)
	c.waitConverged()
}

func TestRollingRestartUnderLoad(t *testing.T) {
	t.Parallel()
	needs.Long(t)
	c := startCluster(t, 3, "--snapshot-count=100")
	c.underLoad(func(progress func()) {
		for _, m := range c.Members {
			_, err := c.client().MoveLeader(patient(t), m.ID())
			require.NoError(t, err)
			require.NoError(t, m.Terminate(patient(t)))
			progress()
			c.restart()
			progress()
		}
	})
	c.waitConverged()
}

func TestLinearizableThroughChangesOfMembers(t *testing.T) {
	t.Parallel()
	needs.Long(t)
	steps, err := schedule.Parse([]byte(`[{fault: replace-leader, for: 1s}, {fault: wipe-follower, after: 0s, for: 1s},
		{fault: crash-changing-members, after: 0s, for: 1s}, {fault: replace-follower, after: 0s, for: 1s}]`), false)
	require.NoError(t, err)
	passChaos(t, chaos.Config{Members: 3, Seed: 1, Schedule: steps})
}

func TestEtcdctlChangesMembers(t *testing.T) {
	t.Parallel()
	program := needs.Program(t, "etcdctl")
	c := startCluster(t, 3)
	command := func(line string) *exec.Cmd {
		options := []string{"--endpoints", strings.Join(c.Endpoints(), ","), "--dial-timeout", patience.String(), "--command-timeout", patience.String()}
		return exec.Command(program, append(options, strings.Fields(line)...)...)
	}
	etcdctl := func(line string) string { return start(t, command(line)).succeed() }
	refused := func(line, why string) { assert.Contains(t, run(t, command(line)).stderr, why, line) }

	fresh, err := c.NewMember()
	require.NoError(t, err)
	c.Members = c.Others(fresh) // for now, no endpoint
	added := etcdctl("member add m4 --learner --peer-urls=http://" + freeAddr(t))
	require.Contains(t, added, `ETCD_INITIAL_CLUSTER_STATE="existing"`)
	id := regexp.MustCompile(`Member +(\w+) added`).FindStringSubmatch(added)[1]
	assert.Contains(t, etcdctl("member list"), id+", unstarted, ")
	assert.Contains(t, etcdctl("member update "+id+" --peer-urls=http://"+fresh.PeerAddr), "updated")
	refused("member add m5 --peer-urls=http://"+fresh.PeerAddr, "Peer URLs already exists")
	refused("member promote "+id, "in sync with leader")
	refused("move-leader "+id, "bad leader transferee")
	refused("member remove 1", "member not found")

	c.Members = append(c.Members, fresh)
	require.NoError(t, fresh.Join())
	eventually(t, "the learner has started", func() bool {
		return strings.Contains(etcdctl("member list"), id+", started, m4, http://"+fresh.PeerAddr+", http://"+fresh.Endpoint+", true")
	})
	eventually(t, "the learner is promoted", func() bool { return run(t, command("member promote "+id)).status == 0 })
	refused("member promote "+id, "can only promote a learner")
	assert.Contains(t, etcdctl("move-leader "+id), "Leadership transferred")
	require.Equal(t, fresh, c.leader())

	// The leader is removed through itself.
	fresh.ExpectExit()
	removal := command("member remove " + id)
	removal.Args[2] = fresh.Endpoint
	assert.Contains(t, start(t, removal).succeed(), "removed from cluster")
	require.NoError(t, fresh.AwaitRefusal(patient(t), "was removed from the cluster"))
	require.NoError(t, c.Forget(fresh))
	assert.Equal(t, 3, strings.Count(etcdctl("member list"), ", started, "))
}

func TestManualReplacesAndRestartsMembers(t *testing.T) {
	t.Parallel()
	o := newOperator(t)
	o.follow("Running a cluster")
	o.on(adminHost, "muster set greeting hello")
	for _, host := range []string{"a", "b", "c"} {
		o.step("A rolling restart")
		o.stop(host)
		o.restart(host)
		o.step("A rolling restart")
	}

	o.stop("b")
	require.Contains(t, o.try(adminHost, "muster member remove a").stderr, "removing a would lose the quorum")
	o.destroy("b")
	require.Contains(t, o.try("b", o.members["b"].command).stderr, "run 'muster member remove b'")
	o.follow("A damaged member")

	o.destroy("c")
	require.Regexp(t, `(?m)^d +\w+ +follower +http://\S+4:2379`, o.follow("Replacing a member"))
	o.destroy("a")
	require.Equal(t, "hello\n", o.on(adminHost, "muster get greeting # until there is a leader"))
}

// The members admit a certificate only for a member's host, and were recorded with http:// URLs.
func TestAMemberJoinsOverTLS(t *testing.T) {
	t.Parallel()
	needs.Program(t, "openssl")
	o := newOperator(t)
	o.follow("Running a cluster")
	o.stop("a", "b", "c")
	o.follow("Turning on TLS")
	o.on(adminHost, `$ISSUE -subj /CN=d -addext subjectAltName=IP:10.0.0.4 -out d.pem -keyout d-key.pem
JOIN=$(muster member add d --peer-urls https://10.0.0.4:2380)`)
	o.on("d", `muster serve $JOIN --data-dir /var/lib/muster --listen-client-urls https://$IP:2379 --listen-peer-urls https://$IP:2380 \
  --cert-file d.pem --key-file d-key.pem --trusted-ca-file trusted.pem \
  --peer-cert-file d.pem --peer-key-file d-key.pem --peer-trusted-ca-file trusted.pem
muster member promote d # until it has caught up`)
	o.on(adminHost, "muster member remove a")
	require.Contains(t, o.members["a"].wait().stderr, "was removed from the cluster")
	o.destroy("b")
	o.on(adminHost, "muster set greeting hello # until c and d have a leader")
}
