package bench

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/agent"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestJobsLeavesNothingBehindAndSubmitNeedsRealAgents(t *testing.T) {
	cluster := membertest.Start(t, 1)
	store, options := cluster.Client(), Defaults()
	options.Endpoints, options.Duration, options.Count, options.Nodes, options.Queued = cluster.Endpoints(),
		time.Minute, 3, 12, 50
	result, err := Run(t.Context(), "jobs", options)
	require.NoError(t, err)
	require.EqualValues(t, 3, result.Operations)
	for _, detail := range result.Details {
		require.Positive(t, detail.P50Millis, detail.What)
	}
	for job, err := range store.Jobs(t.Context(), nil) {
		require.NoError(t, err)
		require.True(t, job.GetStatus().GetState().Final())
	}
	_, err = Run(t.Context(), "submit", options)
	require.ErrorContains(t, err, "the cluster has no nodes")

	ctx, stop := context.WithCancel(t.Context())
	registered, ended := make(chan struct{}, 1), make(chan error)
	go func() {
		ended <- agent.Run(ctx, agent.Config{
			Client: store, Name: "real", TTL: time.Minute, WorkDir: t.TempDir(), KeepFor: time.Hour, KeepBytes: 1 << 30,
			Env: agent.Inheritable(os.Environ(), []string{"GORACE"}), Logger: hclog.NewNullLogger(),
			Registered: func() { registered <- struct{}{} },
		})
	}()
	defer func() { stop(); assert.NoError(t, <-ended) }()
	<-registered
	result, err = Run(t.Context(), "submit", options)
	require.NoError(t, err)
	require.EqualValues(t, 3, result.Operations)
	_, err = Run(t.Context(), "jobs", options)
	require.ErrorContains(t, err, "would take real jobs")
}
