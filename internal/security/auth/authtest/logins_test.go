package authtest

import (
	"bytes"
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

func put(key string) *pb.Request { return ops.Batch(ops.Put([]byte(key), nil, 0)) }

func TestATokenWorksOnEveryMemberUntilItIsEnded(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 3, func(c *server.Config) { c.SnapshotCount = 4 })
	ana, bob := s.token("ana"), s.token("bob")
	everywhere := func(token, key string, want error) {
		t.Helper()
		for member := range 3 {
			for _, req := range []*pb.Request{put(key), ops.Batch(ops.Get([]byte(key)))} {
				req.Credential = token
				_, err := s.Server(member).Do(s.ctx, req)
				require.ErrorIs(t, err, want)
			}
		}
	}
	everywhere(ana, "a/k", nil)
	leader := s.Leader()
	s.Stop(leader)
	require.NoError(t, s.root.WithToken(ana).Set(s.ctx, "a/k", nil))
	s.Restart(leader)
	s.WaitHealthy()
	everywhere(ana, "a/k", nil)
	everywhere(ana, "b/k", client.ErrPermissionDenied)

	s.must(s.root.SetPassword(s.ctx, "ana", "new"))
	everywhere(ana, "a/k", client.ErrUnauthenticated)
	everywhere(bob, "b/k", nil)
	s.must(s.root.DeleteUser(s.ctx, "bob"))
	s.must(s.root.AddUser(s.ctx, "bob", passwordOf("bob")))
	everywhere(bob, "b/k", client.ErrUnauthenticated)
	s.must(s.root.DisableAuth(s.ctx))
	everywhere(bob, "a/k", nil)
}

func TestATokenExpiresButItsWatchGoesOn(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 1, func(c *server.Config) { c.TokenTTL = 3 * time.Second })
	var ana *client.Client
	var watcher *client.Watcher
	s.eventually(func() bool { // a starved machine can outlast the token
		var err error
		ana = s.root.WithToken(s.token("ana"))
		watcher, err = ana.Watch(s.ctx, "a/k", client.WatchOptions{})
		return err == nil
	})
	defer watcher.Close()
	s.eventually(func() bool {
		return pb.AsError(ana.Set(s.ctx, "a/other", nil)).GetCode() == pb.Code_CODE_UNAUTHENTICATED
	})
	s.token("ana") // which clears out the expired one
	s.must(s.root.AddRole(s.ctx, "unrelated"))
	s.must(s.root.Set(s.ctx, "a/k", nil))
	events, err := watcher.Next()
	require.NoError(t, err)
	assert.Len(t, events, 1)
}

func TestTheClientLogsInAgainWithoutReorderingItsWrites(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 1)
	file := filepath.Join(t.TempDir(), "password")
	s.must(os.WriteFile(file, []byte("\ufeff"+passwordOf("ana")+"\r\n"), 0o600))
	ana := s.connect(client.Config{User: "ana", PasswordFile: file})
	watcher, err := ana.Watch(s.ctx, "a/last", client.WatchOptions{})
	require.NoError(t, err)
	defer watcher.Close()

	var want []byte
	var waits []func() (*pb.Response, error)
	for i := range 200 {
		if i%50 == 25 {
			s.must(s.root.SetPassword(s.ctx, "ana", passwordOf("ana")))
		}
		want = append(want, byte(i))
		waits = append(waits, ana.Start(s.ctx, ops.Batch(ops.Append([]byte("a/k"), []byte{byte(i)}))))
	}
	for _, wait := range waits {
		_, err := wait()
		require.NoError(t, err)
	}
	got, err := ana.Get(s.ctx, "a/k")
	require.NoError(t, err)
	assert.Equal(t, want, got.Value)
	s.must(ana.Set(s.ctx, "a/last", bytes.Repeat([]byte("v"), 4096)))
	_, err = watcher.Next()
	require.NoError(t, err)

	s.must(s.root.SetPassword(s.ctx, "ana", "rotated"))
	err = ana.Set(s.ctx, "a/k", bytes.Repeat([]byte("v"), 4096))
	require.ErrorIs(t, err, client.ErrUnauthenticated)
	assert.EqualError(t, err, `cannot log in as "ana": the user's name or password is wrong`)
	s.must(os.WriteFile(file, []byte("rotated"), 0o600))
	s.eventually(func() bool { return ana.Set(s.ctx, "a/k", nil) == nil })
}

func TestOpenWaitsAndWatchesEndWithTheirPermission(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		change func(s *secured) error
		want   error
	}{
		"permission revoked": {func(s *secured) error {
			return s.root.RevokePermission(s.ctx, "ana", client.PrefixPermission(pb.Permission_KIND_READ, "a"))
		}, client.ErrPermissionDenied},
		"role deleted":     {func(s *secured) error { return s.root.DeleteRole(s.ctx, "ana") }, client.ErrPermissionDenied},
		"password changed": {func(s *secured) error { return s.root.SetPassword(s.ctx, "ana", "new") }, client.ErrUnauthenticated},
		"user deleted":     {func(s *secured) error { return s.root.DeleteUser(s.ctx, "ana") }, client.ErrUnauthenticated},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startSecured(t, 1)
			ana := s.as("ana").WithPrefix("a")
			watcher, err := ana.Watch(s.ctx, "k", client.WatchOptions{})
			require.NoError(t, err)
			defer watcher.Close()
			_, err = ana.Do(s.ctx, ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Arrive{
				Arrive: &pb.ArriveAtBarrier{Name: "gate", Size: 2, Ranks: []uint32{0}},
			}}))
			require.NoError(t, err)
			var open sync.WaitGroup
			open.Go(func() {
				_, err := ana.Do(s.ctx, ops.RendezvousQuery(&pb.RendezvousQuery{Query: &pb.RendezvousQuery_AwaitBarrier{AwaitBarrier: &pb.AwaitBarrier{Name: "gate"}}}))
				assert.ErrorIs(t, err, c.want)
			})
			open.Go(func() { assert.ErrorIs(t, ana.Wait(s.ctx, "k"), c.want) })
			s.eventually(func() bool {
				response, _ := s.root.Do(s.ctx, &pb.Request{Body: &pb.Request_ListWaits{ListWaits: &pb.ListWaits{}}})
				return response.GetWaits().GetTotal() == 1
			})
			s.must(c.change(s))
			open.Wait() // with no further write to wake them
			s.must(s.root.Set(s.ctx, "a/k", nil))
			_, err = watcher.Next()
			assert.ErrorIs(t, err, c.want)
		})
	}
}

func TestEnablingAuthEndsAnonymousWatchesAndProtectsOldLeases(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 1)
	s.must(s.root.DisableAuth(s.ctx))
	anonymous := s.Client()
	watcher, err := anonymous.Watch(s.ctx, "a/quiet", client.WatchOptions{})
	require.NoError(t, err)
	defer watcher.Close()
	lease, err := anonymous.Grant(s.ctx, time.Hour)
	require.NoError(t, err)
	_, err = anonymous.Do(s.ctx, ops.Batch(ops.Put([]byte("a/k"), nil, int64(lease))))
	require.NoError(t, err)
	ana := s.as("ana") // who has had no need to log in
	hers, err := ana.Watch(s.ctx, "a/k", client.WatchOptions{})
	require.NoError(t, err)
	defer hers.Close()
	_, err = ana.Renew(s.ctx, lease)
	require.NoError(t, err)

	s.must(s.root.EnableAuth(s.ctx))
	_, err = watcher.Next()
	assert.ErrorIs(t, err, client.ErrUnauthenticated)
	assert.ErrorIs(t, anonymous.Set(s.ctx, "a/k", nil), client.ErrUnauthenticated, "its session is older than authentication")
	assert.ErrorIs(t, s.as("bob").Revoke(s.ctx, lease), client.ErrPermissionDenied)
	assert.NoError(t, ana.Revoke(s.ctx, lease))
	_, err = hers.Next()
	assert.NoError(t, err)
}

func TestWritingDoesNotAllowReading(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 1)
	s.addUser("writer", client.PrefixPermission(pb.Permission_KIND_WRITE, "a"))
	s.addUser("reader", client.PrefixPermission(pb.Permission_KIND_READ, "a"))
	users, k := map[string]*client.Client{"writer": s.as("writer"), "reader": s.as("reader")}, []byte("a/k")
	for op, who := range map[*pb.Op]string{
		ops.Put(k, nil, 0): "writer", ops.Delete(k): "writer", ops.Push(k, nil): "writer", ops.Append(k, nil): "writer",
		ops.Get(k): "reader", ops.QueueLength(k): "reader",
		ops.Pop(k): "", ops.Add(k, 1, 0): "", ops.Nested(ops.CompareAndSet(ops.Absent(k), nil, 0).GetTxn()): "",
		{Op: &pb.Op_Put{Put: &pb.PutOp{Key: k, ReturnPrevious: true}}}:          "",
		{Op: &pb.Op_Delete{Delete: &pb.DeleteOp{Key: k, ReturnPrevious: true}}}: "",
	} {
		for user, c := range users {
			if _, err := c.Do(s.ctx, ops.Batch(op)); user == who {
				assert.NoError(t, err, "%v by %s", op, user)
			} else {
				assert.ErrorIs(t, err, client.ErrPermissionDenied, "%v by %s", op, user)
			}
		}
	}
}

func (s *secured) relay(call *pb.Call) *pb.Reply {
	replies := make(chan *pb.Reply, 1)
	s.Server(0).Relay(s.ctx, call, func(reply *pb.Reply) { replies <- reply })
	return <-replies
}

func TestASessionServesOnlyWhoeverOpenedIt(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 1)
	ana, bob := s.token("ana"), s.token("bob")
	open := func(token string) *pb.Token {
		return s.relay(&pb.Call{Kind: pb.Call_KIND_OPEN_SESSION, Credential: token}).GetResponse().GetSession()
	}
	hers, his := open(ana), open(bob)
	write := &pb.Call{Session: hers, Sequence: 1, Credential: ana, Request: put("a/k")}
	first := s.relay(write)
	require.Nil(t, first.GetError())

	guess := &pb.Token{Incarnation: his.GetIncarnation(), Serial: hers.GetSerial()}
	for _, call := range []*pb.Call{{Sequence: 1}, {Sequence: 2, Request: put("b/k")}, {Acknowledged: 1}, {Kind: pb.Call_KIND_CLOSE_SESSION}} {
		call.Session, call.Credential = guess, bob
		assert.Equal(t, pb.Code_CODE_SESSION_EXPIRED, s.relay(call).GetError().GetCode(), "%v", call)
	}
	assert.Equal(t, first.String(), s.relay(write).String())
}

type lockedBuffer struct {
	sync.Mutex
	text []byte
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	b.text = append(b.text, p...)
	return len(p), nil
}

func TestNoSecretReachesTheDiskOrTheLog(t *testing.T) {
	t.Parallel()
	var logged lockedBuffer
	s := startSecured(t, 1, func(c *server.Config) {
		c.Logger = hclog.New(&hclog.LoggerOptions{Level: hclog.Trace, Output: &logged})
	})
	token := s.token("ana")
	s.must(s.root.WithToken(token).Set(s.ctx, "a/k", []byte("a value that is no secret")))
	for _, user := range []string{"ana", passwordOf("ana")} {
		_, err := s.root.Login(s.ctx, user, passwordOf("a typo"))
		require.ErrorIs(t, err, client.ErrUnauthenticated)
		assert.NotContains(t, err.Error(), "secret")
	}
	_, err := s.etcd("root").UserChangePassword(s.ctx, "bob", passwordOf("bob, again"))
	require.NoError(t, err)
	// Callers' mistakes: a login sent as a write, and a password in place of its hash.
	assert.NotNil(t, s.relay(&pb.Call{Sequence: 1, Request: auth.Login("ana", passwordOf("ana"))}).GetError())
	_, err = s.root.Do(s.ctx, auth.Command(&pb.AuthCommand{Action: pb.AuthCommand_ACTION_ADD_USER, User: "u", PasswordHash: []byte(passwordOf("u"))}))
	assert.ErrorIs(t, err, client.ErrInvalid)
	_, err = s.Server(0).Do(s.ctx, ops.Batch(ops.Put([]byte("k"), bytes.Repeat([]byte("unauthenticated bulk "), 100), 0)))
	assert.ErrorIs(t, err, client.ErrUnauthenticated)

	s.Stop(0)
	all := bytes.Clone(logged.text)
	s.must(filepath.WalkDir(s.DataDir(0), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(path)
		all = append(all, bytes.TrimRight(content, "\x00")...)
		return err
	}))
	require.True(t, bytes.Contains(all, []byte("a value that is no secret")))
	for _, secret := range []string{passwordOf(""), token[:26], "unauthenticated bulk"} {
		assert.False(t, bytes.Contains(all, []byte(secret)), secret)
	}
}

func (s *secured) etcd(user string) *clientv3.Client {
	c, err := clientv3.New(clientv3.Config{Endpoints: s.Endpoints(), Username: user, Password: passwordOf(user), Logger: zap.NewNop(), Context: s.ctx})
	s.must(err)
	s.t.Cleanup(func() { _ = c.Close() })
	return c
}

func TestEtcdsClientRefreshesItsToken(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 1)
	ana := s.etcd("ana")
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	events := ana.Watch(ctx, "a/k", clientv3.WithCreatedNotify())
	require.True(t, (<-events).Created)

	s.must(s.root.SetPassword(ctx, "ana", passwordOf("ana")))
	_, err := ana.Put(ctx, "a/k", "v")
	require.NoError(t, err)
	require.Len(t, (<-events).Events, 1)
	foreign := <-ana.Watch(ctx, "b/k")
	assert.ErrorContains(t, foreign.Err(), rpctypes.ErrPermissionDenied.Error())

	s.must(s.root.RevokeRole(ctx, "ana", "ana"))
	s.must(s.root.Set(ctx, "a/k", nil))
	for response := range events {
		assert.Empty(t, response.Events)
	}
	require.NoError(t, ctx.Err())
}

func TestEtcdsErrors(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 1)
	root, ctx := s.etcd("root"), s.ctx
	failure := func(_ any, err error) error { return err }
	for i, c := range [][2]error{
		{failure(root.UserAdd(ctx, "ana", "p")), rpctypes.ErrUserAlreadyExist},
		{failure(root.UserGet(ctx, "nobody")), rpctypes.ErrUserNotFound},
		{failure(root.UserDelete(ctx, "root")), rpctypes.ErrInvalidAuthMgmt},
		{failure(root.UserRevokeRole(ctx, "root", "root")), rpctypes.ErrInvalidAuthMgmt},
		{failure(root.UserRevokeRole(ctx, "ana", "bob")), rpctypes.ErrRoleNotGranted},
		{failure(root.UserGrantRole(ctx, "ana", "none")), rpctypes.ErrRoleNotFound},
		{failure(root.RoleAdd(ctx, "ana")), rpctypes.ErrRoleAlreadyExist},
		{failure(root.RoleAdd(ctx, "")), rpctypes.ErrRoleEmpty},
		{failure(root.RoleRevokePermission(ctx, "ana", "b/", "b0")), rpctypes.ErrPermissionNotGranted},
		{failure(root.RoleGrantPermission(ctx, "ana", "z", "a", 0)), rpctypes.ErrInvalidAuthMgmt},
		{failure(root.Authenticate(ctx, "ana", "wrong")), rpctypes.ErrAuthFailed},
		{failure(root.Authenticate(ctx, "nobody", "")), rpctypes.ErrAuthFailed},
		{failure(root.AuthDisable(ctx)), nil},
		{failure(root.Authenticate(ctx, "ana", passwordOf("ana"))), rpctypes.ErrAuthNotEnabled},
		{failure(root.UserRevokeRole(ctx, "root", "root")), nil},
		{failure(root.AuthEnable(ctx)), rpctypes.ErrRootRoleNotExist},
		{failure(root.UserDelete(ctx, "root")), nil},
		{failure(root.AuthEnable(ctx)), rpctypes.ErrRootUserNotExist},
	} {
		assert.ErrorIs(t, c[0], c[1], "call %d", i)
	}
}
