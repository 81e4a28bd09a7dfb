package cli

import (
	"cmp"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Cobra ends its answer with what the shell is to do besides.
const (
	thenFiles       = ":0"
	thenNothing     = ":4"
	thenNoSpace     = ":6"
	thenDirectories = ":16"
)

// offered is the answer to a Tab at the end of line, on one line.
func offered(t *testing.T, line string) string {
	run := invoke(t, "", append([]string{cobra.ShellCompNoDescRequestCmd}, strings.Split(line, " ")...)...)
	require.Equal(t, clikit.ExitDone, run.wait())
	return strings.ReplaceAll(strings.TrimSpace(run.stdout.String()), "\n", " ")
}

func TestCompletionOfWordsAndFiles(t *testing.T) {
	t.Parallel()
	for line, want := range map[string]string{
		"sn":                        "snapshot " + thenNothing,
		"job w":                     "why wait " + thenNothing,
		"get --ra":                  "--raw " + thenNothing,
		"serve --log-store ":        "wal bolt " + thenNothing,
		"job list --state queued,r": "queued,running " + thenNothing,
		"job download j m":          "models " + thenNothing,
		"role grant r read":         "read readwrite " + thenNothing,
		"job submit ":               thenFiles,
		"status --cacert ":          thenFiles,
		"register k v -- ":          thenFiles,
		"serve --data-dir ":         thenDirectories,
		"job submit a.yml ":         thenNothing,
		"status ":                   thenNothing,
		"set k ":                    thenNothing,
		"get --timeout ":            thenNothing,
	} {
		assert.Equal(t, want, offered(t, line), line)
	}
}

func TestCompletionOffersTheClustersPlainNames(t *testing.T) {
	cluster := membertest.Start(t, 1)
	t.Setenv("MUSTER_ENDPOINTS", cluster.Endpoints()[0])
	c, ctx := cluster.Client(), t.Context()
	must := func(_ any, err error) {
		t.Helper()
		require.NoError(t, err)
	}
	keys := []string{
		"a/b", "a/b/c", "a/z", "ana/ppo/t1/status/w", "zone", "é", "-rf", "z\x1b[2J", "z$(id)", "z`id`", "z;id", "z y",
		"z\nid", "z\tx", "z*", "z\u202e", "z\xff",
	}
	for i := range 150 { // more than a page
		keys = append(keys, fmt.Sprint("a/m/", i))
	}
	batch := client.If()
	for _, key := range keys {
		batch = batch.Then(client.OpSet(key, []byte("RUNNING")))
	}
	must(c.Txn(ctx, batch))
	lease, err := c.Grant(ctx, time.Hour)
	require.NoError(t, err)
	must(agentcalls.RegisterNode(ctx, c, &pb.NodeSpec{Name: "gpu1", AgentId: "1", Address: "10.0.0.1"}, lease))
	for _, id := range []string{"llama", "l$(id)"} {
		lease, err := c.Grant(ctx, time.Hour)
		require.NoError(t, err)
		must(c.Do(ctx,
			ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
				Id: id, Lease: int64(lease), Offer: &pb.NodeOffer{Host: "h", Address: "10.0.0.1", Ranks: 1},
				Settings: &pb.RunSettings{MinNodes: 2, MaxNodes: 2, JoinTimeoutMs: 600_000},
			}}})))
	}
	must(c.DrainNode(ctx, &pb.DrainNode{Name: "gpu1"})) // a job that is placed ends only on its agent's word
	for _, id := range []string{"old", "new"} {
		must(c.SubmitJob(ctx, &pb.JobSpec{Id: id, Command: "train", Resources: &pb.JobResources{InstanceCount: 1}}))
	}
	must(c.KillJob(ctx, "old"))
	must(nil, cmp.Or(c.SetTeamCap(ctx, "vision", 8), c.AddUser(ctx, "ana", ""), c.AddRole(ctx, "readers")))

	for line, want := range map[string]string{
		"get ":              "a/ ana/ zone é " + thenNoSpace,
		"get z":             "zone " + thenNothing,
		"wait zone a/":      "a/b a/b/ a/m/ a/z " + thenNoSpace,
		"get --prefix a b/": "b/c " + thenNothing,
		"ls --prefix ":      "a/ ana/ " + thenNoSpace,
		"job show ":         "new old " + thenNothing,
		"job stop ":         "new " + thenNothing,
		"rdzv show ":        "llama " + thenNothing,
		"node drain ":       "gpu1 " + thenNothing,
		"team cap v":        "vision " + thenNothing,
		"member remove ":    "m1 " + thenNothing,
		"trial show ana/p":  "ana/ppo/t1 " + thenNothing,
		"user grant ":       "ana " + thenNothing,
		"user grant ana re": "readers " + thenNothing,
	} {
		// On a busy machine the bound may pass first.
		assert.EventuallyWithT(t, func(c *assert.CollectT) { assert.Equal(c, want, offered(t, line)) },
			membertest.Timeout, membertest.Poll, line)
	}
}

func TestCompletionGivesUpOnASilentCluster(t *testing.T) {
	t.Parallel()
	silent, err := clientport.Listen(t.Context(), "the test", "127.0.0.1:0")
	require.NoError(t, err)
	defer clientport.CloseAll(silent)
	assert.Equal(t, thenNothing, offered(t, "job show --endpoints "+silent[0].Addr().String()+" "))
}
