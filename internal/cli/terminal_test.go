package cli

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestNoListingLetsUsersTextActOnATerminal(t *testing.T) {
	t.Parallel()
	const hostile = "evil\x1b[2J\a\r\x7f\u009b2J\u202e\U000e0041"
	cluster := membertest.Start(t, 1)
	c, ctx := cluster.Client(), t.Context()
	must := func(_ any, err error) {
		t.Helper()
		require.NoError(t, err)
	}
	lease, err := c.Grant(ctx, time.Hour)
	require.NoError(t, err)
	must(nil, c.Set(ctx, "u/e/"+hostile+"/status/"+hostile, []byte(hostile)))
	must(c.Do(ctx, ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
		Id: hostile, Lease: int64(lease), Unfit: hostile,
		Offer:    &pb.NodeOffer{Host: hostile, Address: hostile, Ranks: 1},
		Settings: &pb.RunSettings{MinNodes: 2, MaxNodes: 2, JoinTimeoutMs: 600_000},
	}}})))
	lease, err = c.Grant(ctx, time.Hour)
	require.NoError(t, err)
	must(agentcalls.RegisterNode(ctx, c,
		&pb.NodeSpec{Name: "n1", AgentId: "1", Address: hostile, Gpus: 1, GpuModel: hostile}, lease))
	must(c.DrainNode(ctx, &pb.DrainNode{Name: "n1", Reason: hostile}))
	must(c.SubmitJob(ctx, &pb.JobSpec{
		Id: "j", DisplayName: hostile, ExperimentName: hostile, Description: hostile, Command: hostile,
		Resources: &pb.JobResources{InstanceCount: 1},
	}))

	acts := func(r rune) bool { return r != '\n' && r != '\t' && !unicode.IsGraphic(r) }
	run := func(args ...string) string {
		done := invoke(t, "", append(args, "--endpoints", cluster.Endpoints()[0], "--timeout=30s")...)
		done.wait()
		output := done.stdout.String() + done.stderr.String()
		assert.Contains(t, output, "evil", "%q", args)
		assert.False(t, strings.ContainsFunc(output, acts), "%q printed %q", args, output)
		return output
	}
	for _, args := range [][]string{
		{"ls", "--values"}, {"get", hostile}, {"rdzv", "list"}, {"rdzv", "show", hostile}, {"trial", "list"},
		{"trial", "show", "u/e/" + hostile},
		{"node", "list"}, {"job", "list"}, {"job", "show", "j"},
	} {
		run(args...)
		run(append(args, "--json")...)
	}
	var listed struct{ Value string }
	require.NoError(t, json.Unmarshal([]byte(run("ls", "--values", "--json")), &listed))
	assert.Equal(t, hostile, listed.Value)
}
