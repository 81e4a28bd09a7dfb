package authtest

import (
	"context"
	"net"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/frontend/proxy"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

// secured is a cluster with authentication on. The users ana and bob each have a
// role of the same name, for the prefix and team "a" and "b".
type secured struct {
	*membertest.Cluster
	t    *testing.T
	ctx  context.Context
	root *client.Client
}

func passwordOf(user string) string { return "the secret of " + user }

func startSecured(t *testing.T, size int, adjust ...func(*server.Config)) *secured {
	ctx := membertest.Context(t)
	s := &secured{Cluster: membertest.Start(t, size, adjust...), t: t, ctx: ctx}
	s.root = s.as("root")
	s.must(s.root.AddUser(ctx, "root", passwordOf("root")))
	s.must(s.root.GrantRole(ctx, "root", "root"))
	s.must(s.root.EnableAuth(ctx))
	for user, team := range map[string]string{"ana": "a", "bob": "b"} {
		s.addUser(user, client.PrefixPermission(pb.Permission_KIND_READWRITE, team), &pb.Permission{Kind: pb.Permission_KIND_JOBS, Team: team})
	}
	return s
}

func (s *secured) must(err error) {
	s.t.Helper()
	require.NoError(s.t, err)
}

func (s *secured) addUser(name string, permissions ...*pb.Permission) {
	s.must(s.root.AddUser(s.ctx, name, passwordOf(name)))
	s.must(s.root.AddRole(s.ctx, name))
	s.must(s.root.GrantRole(s.ctx, name, name))
	for _, p := range permissions {
		s.must(s.root.GrantPermission(s.ctx, name, p))
	}
}

func (s *secured) as(user string) *client.Client {
	return s.connect(client.Config{User: user, Password: passwordOf(user)})
}

func (s *secured) connect(config client.Config) *client.Client {
	config.Endpoints = s.Endpoints()
	return membertest.Connect(s.t, config)
}

func (s *secured) token(user string) string {
	token, err := s.root.Login(s.ctx, user, passwordOf(user))
	s.must(err)
	return token
}

func (s *secured) eventually(condition func() bool) {
	s.t.Helper()
	require.Eventually(s.t, condition, membertest.Timeout, membertest.Poll)
}

// startProxy fills in the two addresses. Its TCPStore has the namespace "job".
func (s *secured) startProxy(cfg proxy.Config) proxy.Config {
	var held []net.Listener
	for _, address := range []*string{&cfg.RPCAddr, &cfg.TorchAddr} {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		s.must(err)
		*address, held = listener.Addr().String(), append(held, listener)
	}
	for _, listener := range held {
		s.must(listener.Close())
	}
	cfg.Namespace, cfg.Logger = "job", hclog.NewNullLogger()
	ctx, stop := context.WithCancel(s.ctx)
	ended := make(chan error, 1)
	go func() { ended <- proxy.Run(ctx, cfg) }()
	s.t.Cleanup(func() { stop(); <-ended })
	s.eventually(func() bool {
		conn, err := net.Dial("tcp", cfg.TorchAddr) // the later of the two
		return err == nil && conn.Close() == nil
	})
	return cfg
}
