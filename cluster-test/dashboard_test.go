package clustertest

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/launch/runview"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// markup is user text that would run as script, or control a terminal, if it were not escaped.
	markup      = `<img src=x onerror=ran=1>"'` + "\x1b[2J\u202e"
	markupShown = `<img src=x onerror=ran=1>"'\x1b[2J\u202e`
)

// tour is a browser on one member of a fleet.
type tour struct {
	*fleet
	tab    *browser
	member *testbed.Member
}

func TestDashboard(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	v := tour{tab: startBrowser(t), fleet: startFleet(t)}
	v.member = v.Others(v.leader())[0]
	v.tab.do(chromedp.Navigate("http://" + v.member.Endpoint + "/ui"))
	v.tab.see("healthy", "3 of 3", "via "+v.member.Name)
	v.runs()
	v.trials()
	v.gpus()
	v.keys()
	v.outages()
	v.signingIn()
}

func (v tour) must(_ any, err error) {
	v.t.Helper()
	require.NoError(v.t, err)
}

// see also checks that no user's text has become an element.
func (v tour) see(wanted ...string) string {
	v.t.Helper()
	text := v.tab.see(wanted...)
	require.Equal(v.t, "undefined 0", v.tab.eval(`typeof ran + ' ' + document.querySelectorAll('main img').length`))
	return text
}

// playedRun simulates the nodes of a run, with eight ranks each.
type playedRun struct {
	tour
	store *client.Client
	joins []*pb.JoinRun
}

func (v tour) playRun(prefix, id, hosts string, nodes, restarts uint32) playedRun {
	r := playedRun{v, v.store.WithPrefix(prefix), make([]*pb.JoinRun, nodes)}
	r.each(func(ctx context.Context, i int) error {
		lease, err := v.store.Grant(ctx, time.Hour)
		r.joins[i] = &pb.JoinRun{
			Id: id, Lease: int64(lease), Offer: &pb.NodeOffer{Host: fmt.Sprintf(hosts, i), Ranks: 8, NodeRank: new(uint32(i))},
			Settings: &pb.RunSettings{MinNodes: nodes, MaxNodes: nodes, MaxRestarts: restarts, JoinTimeoutMs: time.Hour.Milliseconds()},
		}
		return err
	})
	r.each(r.join)
	return r
}

func (r playedRun) each(act func(ctx context.Context, node int) error) {
	r.t.Helper()
	group, ctx := errgroup.WithContext(testContext(r.t))
	for i := range r.joins {
		group.Go(func() error { return act(ctx, i) })
	}
	require.NoError(r.t, group.Wait())
}

func (r playedRun) join(ctx context.Context, node int) error {
	resp, err := r.store.Do(ctx, ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: r.joins[node]}}))
	r.joins[node].Ref = resp.GetRendezvous().GetView().GetRef()
	return err
}

func (r playedRun) await(state string) (run runview.Detail) {
	eventually(r.t, "the run is "+state, func() bool {
		var err error
		run, err = runview.Show(testContext(r.t), r.store, r.joins[0].GetId(), 1)
		return err == nil && run.State == state
	})
	return run
}

// restart fails the first round by a rank of node 417, and brings back all nodes but the missing.
func (r playedRun) restart(missing func(node int) bool) {
	r.await("running")
	report := func(ctx context.Context, i int, failures ...*pb.RankFailure) error {
		_, err := r.store.Do(ctx, ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Report{
			Report: &pb.ReportRound{Ref: r.joins[i].GetRef(), Round: 1, Failures: failures},
		}}))
		return err
	}
	r.must(nil, report(testContext(r.t), 417, &pb.RankFailure{Rank: 3338, What: "exited with status 1", LastLines: "RuntimeError: CUDA error: uncorrectable ECC error encountered"}))
	r.each(func(ctx context.Context, i int) error { return report(ctx, i) })
	r.await("forming")
	r.each(func(ctx context.Context, i int) error {
		if missing(i) {
			return r.store.Revoke(ctx, client.LeaseID(r.joins[i].GetLease()))
		}
		return r.join(ctx, i)
	})
}

func (v tour) runs() {
	ctx := testContext(v.t)
	v.playRun("vision", "llama-70b", "gpu%04d", 1250, 3).restart(func(node int) bool { return node == 417 || node == 1103 || node/32 == 22 })
	stuck := v.playRun("speech", markup, markup+"%d", 24, 0)
	round := stuck.store.WithPrefix(stuck.await("running").Namespace)
	v.must(v.store.Do(ctx, ops.Abandon(stuck.joins[5].GetLease())))
	for rank := range 24 * 8 {
		if node := rank / 8; node != 5 && node != 17 {
			wait := &pb.Wait{Keys: [][]byte{[]byte("nccl/" + markup)}, Waiter: stuck.joins[node].GetOffer().GetHost()}
			go func() { _, _ = round.Do(ctx, ops.Wait(wait)) }() // it ends with the test
		}
	}

	v.tab.click("Runs")
	v.see("vision/llama-70b forming", "1,216 of 1,250", "speech/"+markupShown+" running")
	v.tab.shoot("runs")
	v.tab.click("llama-70b")
	v.see("9,728 joined", "272 awaited", "5632–5887 704–735 not seen", "rank 3338 on gpu0417 exited with status 1", "uncorrectable ECC")
	v.tab.shoot("run")
	const grid = `document.querySelector('.pad canvas')`
	assert.Equal(v.t, "true", v.tab.eval(grid+`.clientHeight < 600`), "10,000 ranks fit a screen")
	assert.Contains(v.t, v.tab.eval(grid+`.drawing.describe(53, 1)`), "rank 0 · gpu0000 · joined")

	v.tab.click("Runs")
	v.see("2 runs")
	v.tab.click(markupShown)
	v.see("8 joined", "176 blocked", "8 lost", "40–47 5 "+markupShown+"5 its lease has ended", "8 of its 8 ranks not waiting", "nccl/"+markupShown)
	v.tab.shoot("run-blocked")
}

func (v tour) trials() {
	ctx := testContext(v.t)
	live, doomed := v.store.WithPrefix("vision/ppo/trial1").NewRegistration(time.Minute), v.store.WithPrefix("vision/ppo/trial1").NewRegistration(time.Minute)
	for i, name := range []string{"trainer/0", "trainer/1", "rollout/0", markup} {
		keeper := []*client.Registration{live, doomed, live, live}[i]
		v.must(nil, keeper.Set(ctx, "status/"+name, []byte("RUNNING")))
		v.must(nil, keeper.Set(ctx, "workers/"+name, fmt.Appendf(nil, "10.0.0.%d:9000", i+7)))
	}
	v.must(nil, live.Set(ctx, "gen_servers/5f1c09ab", []byte("10.0.0.20:30000")))
	v.must(nil, v.store.Set(ctx, "speech/grpo/"+markup+"/experiment_status", []byte(markup)))

	v.tab.click("Trials")
	v.see("vision/ppo/trial1 4 live 1 live", "speech/grpo/"+markupShown+" "+markupShown)
	// An answer can come after the address has changed, and before the page is told so.
	v.tab.eval(`history.replaceState(null, '', '#/run')`)
	v.must(nil, v.store.Set(ctx, "speech/grpo/"+markup+"/experiment_status", []byte("COMPLETE")))
	v.see("speech/grpo/" + markupShown + " COMPLETE")
	v.tab.click("trial1")
	v.see("4 of 4", markupShown+" RUNNING 10.0.0.10:9000 live", "5f1c09ab 10.0.0.20:30000 live")
	v.must(nil, doomed.Abandon(ctx))
	v.see("3 of 4", "trainer/1 was RUNNING 10.0.0.8:9000 lost")
	v.tab.shoot("trial")
}

func (v tour) gpus() {
	submit := func(id, team string, nodes, gpus uint32, script string, adjust func(*pb.JobSpec)) {
		spec := v.scriptJob(id, nodes, gpus, script)
		spec.Team, spec.EnvironmentVariables["SAY"] = team, markup
		adjust(spec)
		v.submit(spec)
	}
	submit("smoke", "vision", 1, 1, "exit 3", func(*pb.JobSpec) {})
	v.awaitEnd("smoke", pb.JobState_JOB_STATE_FAILED)
	submit("train", "vision", 2, 2, `printf '%s\n\033[32mgreen\033[0m\n1%%\r99%%\n' "$SAY"; gate more; echo later-$((6*7)); gate end`, func(spec *pb.JobSpec) {
		spec.Secrets, spec.EnvironmentVariables["TOKEN"] = map[string]string{"key": "hunter2"}, "hunter2"
		spec.Services = map[string]*pb.JobService{"board": {Type: "custom", Command: "sleep 600"}}
	})
	submit("whisper", "speech", 1, 1, "gate end", func(spec *pb.JobSpec) { spec.DisplayName = markup })
	v.awaitRunning("train", 1)
	v.awaitRunning("whisper", 1)
	submit("sweep", "vision", 3, 2, "true", func(*pb.JobSpec) {})
	why, err := v.store.ExplainJob(testContext(v.t), "sweep")
	require.NoError(v.t, err)

	v.tab.click("GPUs")
	v.see("5 of 6", "1 sweep vision", why.GetReasons()[0].GetMessage(), "whisper "+markupShown+" running", "smoke failed")
	v.tab.shoot("gpus")
	v.tab.click("train")
	v.see(markupShown + " green 99%")
	v.open("more")
	assert.NotContains(v.t, v.see("later-42"), "hunter2")
	assert.Regexp(v.t, `^http://[\w.-]+:\d+/$`, v.tab.eval(`document.querySelector('main a.outside').href`))
	v.tab.shoot("job")
}

func (v tour) keys() {
	ctx := testContext(v.t)
	values := map[string][]byte{"vision/" + markup: []byte(markup), "vision/blob\xff": []byte("\x80\x02PK\x00\xff"), "vision/config": []byte(`{"lr": 3e-4, "steps": 90000}`)}
	for i := range 120 {
		values[fmt.Sprintf("vision/shards/%03d", i)] = []byte("done")
	}
	v.must(nil, v.store.MultiSet(ctx, values))
	lease, err := v.store.Grant(ctx, 10*time.Minute)
	v.must(nil, err)
	v.must(nil, v.store.Set(ctx, "vision/master", []byte("10.0.0.7:29500"), client.WithLease(lease)))

	v.tab.click("Keys")
	v.see("speech/ 1 key")
	v.tab.click("vision/")
	v.see(markupShown+" "+markupShown, `blob\xff binary`, "shards/ 120 keys", "of 10m 0s")
	v.tab.shoot("keys")
	v.tab.click(`blob\xff`)
	v.see("80 02 50 4b 00 ff")
	v.tab.shoot("key")
	v.tab.click("Keys")
	v.see("speech/ 1 key")
	v.tab.fill("prefix", "vision/shards/\r")
	assert.NotContains(v.t, v.see("049 done"), "050 done")
	v.tab.click("Next")
	assert.NotContains(v.t, v.see("050 done", "099 done"), "049 done")
}

// outages takes the leader, then the quorum, and then the page's own member. The page is never reloaded.
func (v tour) outages() {
	v.tab.click("Cluster")
	measured := regexp.MustCompile(`Latency, p99 [\d.]+ m?s`)
	eventually(v.t, "the agents' renewals are measured", func() bool { return measured.MatchString(v.see("healthy", "3 of 3")) })
	dead := v.leader()
	if dead == v.member { // there has been an election
		dead = v.Others(dead)[0]
		v.must(v.store.MoveLeader(testContext(v.t), dead.ID()))
	}
	dead.Kill()
	v.see("degraded", "2 of 3", "none to spare", dead.Name+" unreachable", "Leader "+v.leader(v.Others(dead)...).Name)
	v.tab.shoot("cluster")
	v.tab.click("Keys")
	v.must(nil, v.store.Set(testContext(v.t), "after", []byte("the-election")))
	assert.NotContains(v.t, v.see("after the-election"), "Stale")

	v.Others(dead, v.member)[0].Kill()
	v.see("Stale. This is one member’s last known state", "no quorum", "after the-election")
	v.tab.shoot("no-quorum")
	v.member.Kill()
	v.see("Stale. This member does not answer. What you see is", "Open on", "after the-election")
	v.tab.shoot("no-answer")
	v.restart()
	v.must(nil, v.store.Set(testContext(v.t), "after", []byte("the-outage")))
	assert.NotContains(v.t, v.see("after the-outage", "healthy"), "Stale")
}

func (v tour) signingIn() {
	ctx := testContext(v.t)
	for _, user := range []string{"root", "ana"} {
		v.must(nil, v.store.AddUser(ctx, user, "right"))
		v.must(nil, v.store.AddRole(ctx, user))
		v.must(nil, v.store.GrantRole(ctx, user, user))
	}
	v.must(nil, v.store.GrantPermission(ctx, "ana", client.PrefixPermission(pb.Permission_KIND_READ, "vision")))
	v.must(nil, v.store.GrantPermission(ctx, "ana", &pb.Permission{Kind: pb.Permission_KIND_JOBS, Team: "vision"}))
	v.must(nil, v.store.EnableAuth(ctx))

	assert.NotContains(v.t, v.see("Sign in"), "vision")
	v.tab.fill("user", "ana")
	v.tab.fill("password", "wrong\r")
	v.see("The user or the password is wrong.")
	v.tab.shoot("sign-in")
	v.tab.fill("password", "right\r")
	v.see("ana Sign out")
	for page := range slices.Chunk([]string{"Keys", "vision/", "Runs", "llama-70b", "Trials", "trial1", "GPUs", "sweep", "Cluster", "3 of 3"}, 2) {
		v.tab.click(page[0])
		assert.NotContains(v.t, v.see(page[1]), "speech")
	}
	v.tab.eval(`location.hash = '#/job?id=whisper'`)
	v.see("Not permitted", "permission denied")
	v.tab.click("Sign out")
	v.see("This cluster has access control on")
}
