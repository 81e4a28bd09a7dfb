package authtest

import (
	"context"
	"net"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/auth"
	"github.com/muster/muster/internal/proxy"
	"github.com/muster/muster/internal/server"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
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
	ctx, cancel := context.WithTimeout(t.Context(), 4*membertest.Patience)
	t.Cleanup(cancel)
	s := &secured{Cluster: membertest.Start(t, size, adjust...), t: t, ctx: ctx}
	s.root = s.as("root")
	s.addBareUser("root")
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

// addBareUser gives the password the cheapest hash, to keep the tests quick.
func (s *secured) addBareUser(name string) {
	hash, err := bcrypt.GenerateFromPassword([]byte(passwordOf(name)), bcrypt.MinCost)
	s.must(err)
	_, err = s.root.Do(s.ctx, auth.Command(&pb.AuthCommand{Action: pb.AuthCommand_ACTION_ADD_USER, User: name, PasswordHash: hash}))
	s.must(err)
}

func (s *secured) addUser(name string, permissions ...*pb.Permission) {
	s.addBareUser(name)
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
	c, err := client.New(config)
	s.must(err)
	s.t.Cleanup(func() { _ = c.Close() })
	return c
}

func (s *secured) token(user string) string {
	token, err := s.root.Login(s.ctx, user, passwordOf(user))
	s.must(err)
	return token
}

func (s *secured) dial(address string) *grpc.ClientConn {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	s.must(err)
	s.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (s *secured) eventually(condition func() bool) {
	s.t.Helper()
	require.Eventually(s.t, condition, membertest.Patience, membertest.Poll)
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
