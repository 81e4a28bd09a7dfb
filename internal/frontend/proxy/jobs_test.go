package proxy

import (
	"io"
	"net"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// listenerAt has an address and no socket.
type listenerAt struct {
	net.Listener
	ip string
}

func (l listenerAt) Addr() net.Addr { return &net.TCPAddr{IP: net.ParseIP(l.ip), Port: 4670} }

func TestAProxyOpenToAnonymousCallersTakesNoJobs(t *testing.T) {
	cluster, ctx := membertest.Start(t, 1), t.Context()
	root := membertest.Connect(t, client.Config{Endpoints: cluster.Endpoints(), User: "root", Password: "secret"})
	cfg, open := Config{Store: root, Logger: hclog.NewNullLogger()}, []net.Listener{listenerAt{ip: "0.0.0.0"}}

	assert.Nil(t, cfg.jobVeto([]net.Listener{listenerAt{ip: "127.0.0.1"}}))
	require.ErrorContains(t, cfg.jobVeto(open)(ctx), "--unsafe-open-jobs")

	require.NoError(t, root.AddUser(ctx, "root", "secret"))
	require.NoError(t, root.GrantRole(ctx, "root", "root"))
	require.NoError(t, root.AddRole(ctx, "trainers"))
	require.NoError(t, root.GrantPermission(ctx, "trainers", auth.Jobs("vision")))
	require.NoError(t, root.GrantRole(ctx, "root", "trainers"))
	require.NoError(t, root.EnableAuth(ctx))
	require.NoError(t, cfg.jobVeto(open)(ctx), "callers need a token")
	cfg.LendIdentity = true
	require.ErrorContains(t, cfg.jobVeto(open)(ctx), "--unsafe-open-jobs")
	cfg.AllowOpenJobs = true
	assert.Nil(t, cfg.jobVeto(open))
}

func TestAnonymousCallersCannotMakeThemselvesRootThroughAProxy(t *testing.T) {
	cluster, ctx := membertest.Start(t, 1), t.Context()
	root := membertest.Connect(t, client.Config{Endpoints: cluster.Endpoints(), User: "root", Password: "secret"})
	require.NoError(t, root.AddUser(ctx, "root", "secret"))
	require.NoError(t, root.GrantRole(ctx, "root", "root"))
	change := func(cfg Config, ip, token string, action pb.AuthCommand_Action) error {
		req := auth.Command(&pb.AuthCommand{Action: action})
		req.Credential = token
		_, err := cfg.guardedRelay([]net.Listener{listenerAt{ip: ip}}).Do(ctx, req)
		return err
	}

	for _, cfg := range []Config{{Store: root}, {Store: root, LendIdentity: true}} {
		for _, token := range []string{"", "made-up"} {
			require.ErrorContains(t, change(cfg, "0.0.0.0", token, pb.AuthCommand_ACTION_ENABLE), "ask a member")
		}
		require.ErrorContains(t, cfg.jobVeto([]net.Listener{listenerAt{ip: "0.0.0.0"}})(ctx), "--unsafe-open-jobs")
	}
	cfg := Config{Store: root}
	require.NoError(t, change(cfg, "127.0.0.1", "", pb.AuthCommand_ACTION_ENABLE))
	login, err := root.Do(ctx, auth.Login("root", "secret"))
	require.NoError(t, err)
	require.ErrorIs(t, change(cfg, "0.0.0.0", "", pb.AuthCommand_ACTION_DISABLE), client.ErrUnauthenticated)
	require.NoError(t, change(cfg, "0.0.0.0", login.GetAuth().GetToken(), pb.AuthCommand_ACTION_DISABLE))
}

func TestATransferUsesItsCallersToken(t *testing.T) {
	t.Parallel()
	cluster, ctx := membertest.Start(t, 1), t.Context()
	root := membertest.Connect(t, client.Config{Endpoints: cluster.Endpoints(), User: "root", Password: "secret"})
	require.NoError(t, root.AddUser(ctx, "root", "secret"))
	require.NoError(t, root.GrantRole(ctx, "root", "root"))
	require.NoError(t, root.EnableAuth(ctx))
	token, err := root.Login(ctx, "root", "secret")
	require.NoError(t, err)
	fetch := func(cfg Config, token string) error {
		incoming := metadata.NewIncomingContext(ctx, metadata.Pairs(auth.Header, token))
		return meteredFiles{files: cfg.viewOfCaller}.GetCode(incoming, "missing", io.Discard)
	}

	assert.ErrorIs(t, fetch(Config{Store: root}, ""), client.ErrUnauthenticated)
	assert.ErrorIs(t, fetch(Config{Store: root}, token), client.ErrNotFound)
	assert.ErrorIs(t, fetch(Config{Store: root, LendIdentity: true}, "made-up"), client.ErrUnauthenticated)

	// A lent identity is never root: it has only the teams that its user was granted by name.
	assert.ErrorIs(t, fetch(Config{Store: root, LendIdentity: true}, ""), client.ErrPermissionDenied)
	require.NoError(t, root.AddRole(ctx, "vision"))
	require.NoError(t, root.GrantPermission(ctx, "vision", &pb.Permission{Kind: pb.Permission_KIND_JOBS, Team: "vision"}))
	require.NoError(t, root.GrantRole(ctx, "root", "vision"))
	assert.ErrorIs(t, fetch(Config{Store: root, LendIdentity: true}, ""), client.ErrNotFound)
}
