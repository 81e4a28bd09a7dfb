package cli

import (
	"encoding/json"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/registry/trial"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestTrialCommands(t *testing.T) {
	t.Parallel()
	cluster, ctx := membertest.Start(t, 1), t.Context()
	muster := func(args ...string) *invocation {
		return invoke(t, "",
			append(append([]string{"trial"}, args...), "--timeout=30s", "--endpoints="+cluster.Endpoints()[0])...)
	}
	root := cluster.Client()
	write := func(prefix string, lease client.LeaseID, pairs ...string) {
		for i := 0; i < len(pairs); i += 2 {
			require.NoError(t, root.WithPrefix(prefix).Set(ctx, pairs[i], []byte(pairs[i+1]), client.WithLease(lease)))
		}
	}
	live, err := root.Grant(ctx, time.Hour)
	require.NoError(t, err)
	write("", 0, "trial_registry/u/e/trial1", "20250102", "trial_registry/u/e/trial10", "20250103", "not/a/trial/key",
		"")
	write("u/e/trial1", 0,
		"experiment_status", "ExpStatus.RUNNING", "training_samples", "4096", "model_version/actor", "7", "metrics/a/b",
		"1",
		"status/ctl", "READY", "status/model_worker/2", "RUNNING", "status/model_worker/10", "COMPLETED")
	write("u/e/trial1", live, "status/evil\x1b[2J", "two\nlines", "gen_servers/0a", "http://h:1")
	write("u/e/trial10", 0, "workers/actor/0", "h:5", "gen_servers/0b", "h:6", "update_weights_from_disk/9", "1.5",
		"update_weights_from_disk/10", "2.5")

	dying := root.NewRegistration(time.Hour)
	for key, value := range map[string]string{
		"trial1/worker/model_worker/2": "h:2", "trial1/worker/model_worker/10": "h:3", "trial1/gen_servers/0c": "h:4",
		"trial1/worker_key/k": "up", "trial2/status/only": "PAUSED",
	} {
		require.NoError(t, dying.Set(ctx, "u/e/"+key, []byte(value)))
	}
	require.NoError(t, dying.Abandon(ctx))

	muster("list").prints(t, `TRIAL        STATUS   WORKERS                          GENERATION SERVERS
u/e/trial1   RUNNING  1 live, 1 LOST, 2 with no lease  1 live, 1 LOST
u/e/trial2   -        1 LOST                           -
u/e/trial10  -        1 with no lease                  1 with no lease
`)
	shown := muster("show", "u/e/trial1/")
	require.Equal(t, clikit.ExitDone, shown.wait(), shown.stderr.String())
	assert.Equal(t, `Trial             u/e/trial1
Registered        20250102
Status            RUNNING (no lease, may be stale)
Training samples  4096 (no lease, may be stale)
Other keys        1; 'muster ls' lists them below u/e/trial1

WORKER           STATUS              ADDRESS  LEASE
ctl              READY               -        no lease, may be stale
"evil\x1b[2J"    "two\nlines"        -        live
model_worker/2   LOST (was RUNNING)  h:2      LOST at TIME
model_worker/10  COMPLETED           h:3      no lease, may be stale

GENERATION SERVER  ADDRESS     LEASE
0a                 http://h:1  live
0c                 h:4         LOST at TIME

MODEL  VERSION  LEASE
actor  7        no lease, may be stale

OTHER LOST KEY  LAST VALUE  LEASE
worker_key/k    up          LOST at TIME
`, regexp.MustCompile(`20\d\d-\S+, \S+ ago`).ReplaceAllString(shown.stdout.String(), "TIME"))

	asJSON := func(args ...string) (described trial.Trial) {
		run := muster(append(args, "--json")...)
		require.Equal(t, clikit.ExitDone, run.wait(), run.stderr.String())
		require.NoError(t, json.Unmarshal([]byte(run.stdout.String()), &described), "one line")
		described.Revision = 0
		return described
	}
	only := asJSON("list", "u/e/trial2").Workers[0]
	assert.WithinDuration(t, time.Now(), only.LostAt, time.Hour)
	assert.Equal(t, trial.Worker{Name: "only", Status: "LOST", LastStatus: "PAUSED", Liveness: trial.Lost,
		LostAt: only.LostAt}, only)
	neighbour := asJSON("show", "u/e/trial10")
	assert.Equal(t, "10", neighbour.WeightUpdate.Name)

	for _, slip := range []string{"u/e", "u/e/", "u//trial1", "", "u/e/trial1/status", "trial_registry/u/e"} {
		muster("clear", slip).fails(t, clikit.ExitBadInput, "USER/EXPERIMENT/TRIAL")
	}
	muster("clear", "u/e/trial").fails(t, clikit.ExitNo, "there is no trial")
	cleared := muster("clear", "u/e/trial1")
	cleared.prints(t, "10\n")
	assert.Contains(t, cleared.stderr.String(), "2 of the keys had a live lease")
	muster("show", "u/e/trial1").fails(t, clikit.ExitNo, "there is no trial")
	muster("clear", "u/e/trial2").prints(t, "0\n")
	assert.Equal(t, neighbour, asJSON("list"), "trial10 alone is left, as it was")
	muster("list", "nobody").prints(t, "")
}
