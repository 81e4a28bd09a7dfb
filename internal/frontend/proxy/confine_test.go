package proxy

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/prototext"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// site is a cluster, and the way in which its proxies' callers come.
type site struct {
	t     *testing.T
	root  *client.Client
	lend  bool
	token string
}

// forEachCaller runs test as the most powerful caller of each kind.
func forEachCaller(t *testing.T, test func(*site)) {
	t.Helper()
	t.Parallel()
	for _, caller := range []string{"no access control", "root's token", "root's identity lent"} {
		t.Run(caller, func(t *testing.T) {
			t.Parallel()
			ctx, endpoints := membertest.Context(t), membertest.Start(t, 1).Endpoints()
			s := &site{t: t, lend: caller == "root's identity lent"}
			s.root = membertest.Connect(t, client.Config{Endpoints: endpoints, User: "root", Password: "secret"})
			require.NoError(t, s.root.AddUser(ctx, "root", "secret"))
			require.NoError(t, s.root.GrantRole(ctx, "root", "root"))
			if caller != "no access control" {
				require.NoError(t, s.root.EnableAuth(ctx))
			}
			if caller == "root's token" {
				var err error
				s.token, err = s.root.Login(ctx, "root", "secret")
				require.NoError(t, err)
			}
			test(s)
		})
	}
}

func (s *site) ctx() context.Context {
	return metadata.AppendToOutgoingContext(membertest.Context(s.t), auth.Header, s.token)
}

func (s *site) do(req *pb.Request) *pb.Response {
	s.t.Helper()
	resp, err := s.root.Do(s.t.Context(), req)
	require.NoError(s.t, err)
	return resp
}

// leaseWith grants a lease on a member, and attaches keys to it.
func (s *site) leaseWith(id int64, keys ...string) {
	s.do(ops.Grant(&pb.LeaseGrant{Id: id, TtlMs: time.Hour.Milliseconds()}))
	for _, key := range keys {
		s.do(ops.Batch(ops.Put([]byte(key), []byte("secret"), id)))
	}
}

type served struct {
	*site
	etcdserverpb.KVClient
	etcdserverpb.LeaseClient
	address string
	stop    func()
}

func (s *site) config(prefix string) Config {
	return Config{Store: s.root.WithPrefix(prefix), Cluster: s.root, LendIdentity: s.lend, Logger: hclog.NewNullLogger()}
}

func (s *site) proxy(prefix string) served {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(s.t, err)
	require.NoError(s.t, listener.Close())
	cfg := s.config(prefix)
	cfg.RPCAddr = listener.Addr().String()
	ctx, cancel := context.WithCancel(s.t.Context())
	ended := make(chan error, 1)
	go func() { ended <- Run(ctx, cfg) }()
	stop := sync.OnceFunc(func() {
		cancel()
		assert.NoError(s.t, <-ended)
	})
	s.t.Cleanup(stop)
	conn := membertest.Dial(s.t, cfg.RPCAddr)
	p := served{s, etcdserverpb.NewKVClient(conn), etcdserverpb.NewLeaseClient(conn), cfg.RPCAddr, stop}
	_, err = p.Range(s.ctx(), &etcdserverpb.RangeRequest{Key: []byte("k")}, grpc.WaitForReady(true))
	require.NoError(s.t, err)
	return p
}

func (p served) post(path, body string) string {
	req, err := http.NewRequestWithContext(p.ctx(), http.MethodPost, "http://"+p.address+"/v3/"+path, strings.NewReader(body))
	require.NoError(p.t, err)
	req.Header.Set("Authorization", p.token)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(p.t, err)
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	require.NoError(p.t, err)
	return string(answer)
}

func (p served) grant(id int64) int64 {
	granted, err := p.LeaseGrant(p.ctx(), &etcdserverpb.LeaseGrantRequest{ID: id, TTL: 3600})
	require.NoError(p.t, err)
	return granted.GetID()
}

func (p served) keepAlive(id int64) (ttl int64, err error) {
	stream, err := p.LeaseKeepAlive(p.ctx())
	require.NoError(p.t, err)
	require.NoError(p.t, stream.Send(&etcdserverpb.LeaseKeepAliveRequest{ID: id}))
	resp, err := stream.Recv()
	return resp.GetTTL(), err
}

func (p served) listed() (ids []int64) {
	list, err := p.LeaseLeases(p.ctx(), &etcdserverpb.LeaseLeasesRequest{})
	require.NoError(p.t, err)
	for _, lease := range list.GetLeases() {
		ids = append(ids, lease.GetID())
	}
	return ids
}

func TestAPrefixRefusesWhatConcernsTheWholeCluster(t *testing.T) {
	forEachCaller(t, func(s *site) {
		s.leaseWith(42, "b/worker", "ab")
		p := s.proxy("a")
		for path, body := range map[string]string{
			"maintenance/snapshot": `{}`, "maintenance/hash": `{}`, "maintenance/hashkv": `{}`, "maintenance/defragment": `{}`,
			"maintenance/alarm": `{"action":"ACTIVATE","alarm":"CORRUPT","memberID":1}`,
			"kv/compaction":     `{"revision":2}`,
			"auth/enable":       `{}`, "auth/disable": `{}`, "auth/user/list": `{}`, "auth/role/list": `{}`,
			"auth/user/get": `{"name":"root"}`, "auth/role/get": `{"role":"root"}`, "auth/role/add": `{"name":"r"}`,
			"auth/user/add": `{"name":"u","password":"p"}`, "auth/user/changepw": `{"name":"root","password":"p"}`,
		} {
			assert.Contains(s.t, p.post(path, body), "permission denied", path)
		}
		assert.Contains(s.t, p.post("cluster/member/remove", `{"ID":1}`), "does not support")
		assert.NotContains(s.t, p.post("kv/range", `{"key":"AA==","range_end":"AA=="}`), "kvs")
		for path, want := range map[string]string{
			"maintenance/status": `"raftTerm"`, "maintenance/alarm": `"header"`, "auth/status": `"header"`,
			"cluster/member/list": `"muster-proxy"`,
		} {
			assert.Contains(s.t, p.post(path, `{}`), want, path)
		}
	})
}

func TestAPrefixRefusesEveryKindOfRequestThatItDoesNotList(t *testing.T) {
	t.Parallel()
	listed := map[string]bool{
		"txn": true, "wait": true, "login": true, "get_status": true, "auth_query": true,
		"lease_grant": true, "lease_renew": true, "lease_revoke": true, "lease_get": true, "list_leases": true,
	}
	kinds := new(pb.Request).ProtoReflect().Descriptor().Oneofs().ByName("body").Fields()
	for i := range kinds.Len() {
		if name := string(kinds.Get(i).Name()); !listed[name] {
			req := &pb.Request{}
			require.NoError(t, prototext.Unmarshal([]byte(name+"{}"), req))
			_, err := confinement{prefix: "a"}.Do(t.Context(), req)
			assert.ErrorIs(t, err, client.ErrPermissionDenied, name)
		}
	}
}

func TestAPrefixCannotUseOthersLeases(t *testing.T) {
	forEachCaller(t, func(s *site) {
		s.leaseWith(41)
		s.leaseWith(42, "b/worker")
		s.leaseWith(43, "a/shared", "ab")
		a, b := s.proxy("a"), s.proxy("b")
		// A lease that merely has the id of a marker is none.
		forged := a.grant(confinement{prefix: "a"}.markerID(42))
		others := []int64{41, 42, 43, b.grant(0), b.grant(44), confinement{prefix: "b"}.markerID(44)}
		assert.Equal(s.t, []int64{forged}, a.listed())
		before := s.do(ops.Batch()).GetRevision()

		for _, id := range others {
			life, err := a.LeaseTimeToLive(s.ctx(), &etcdserverpb.LeaseTimeToLiveRequest{ID: id, Keys: true})
			require.NoError(s.t, err)
			assert.EqualValues(s.t, -1, life.GetTTL(), id)
			assert.Empty(s.t, life.GetKeys(), id)
			_, err = a.keepAlive(id)
			assert.ErrorIs(s.t, err, rpctypes.ErrGRPCPermissionDenied, id)
			for path, body := range map[string]string{
				"lease/revoke":      `{"ID":"%d"}`,
				"kv/put":            `{"key":"aw==","lease":"%d"}`,
				"kv/txn":            `{"success":[{"request_txn":{"success":[{"request_put":{"key":"aw==","lease":"%d"}}]}}]}`,
				"lock/lock":         `{"name":"aw==","lease":"%d"}`,
				"election/campaign": `{"name":"aw==","lease":"%d"}`,
			} {
				assert.Contains(s.t, a.post(path, fmt.Sprintf(body, id)), "permission denied", "%s with lease %d", path, id)
			}
			s.do(lookUp(&pb.LeaseGet{Id: id}))
		}
		assert.Equal(s.t, before, s.do(ops.Batch()).GetRevision())
	})
}

func TestAPrefixKeepsItsLeasesAcrossProxies(t *testing.T) {
	forEachCaller(t, func(s *site) {
		first := s.proxy("a")
		own := []int64{first.grant(0), first.grant(7), first.grant(-7)}
		first.stop()
		next := s.proxy("a")
		assert.ElementsMatch(s.t, own, next.listed())

		// This is how a proxy that does not tag its leases grants one, and attaches a key to it.
		untagged := s.config("a").relay()
		lease, err := untagged.Do(s.ctx(), &pb.Request{Credential: s.token, Body: ops.Grant(&pb.LeaseGrant{TtlMs: 3600_000}).GetBody()})
		require.NoError(s.t, err)
		s.do(ops.Batch(ops.Put([]byte("a/k"), nil, lease.GetLease().GetId())))

		for _, id := range append([]int64{lease.GetLease().GetId()}, own...) {
			ttl, err := next.keepAlive(id)
			require.NoError(s.t, err)
			assert.EqualValues(s.t, 3600, ttl)
			_, err = next.Put(s.ctx(), &etcdserverpb.PutRequest{Key: []byte("k"), Lease: id})
			require.NoError(s.t, err)
			life, err := next.LeaseTimeToLive(s.ctx(), &etcdserverpb.LeaseTimeToLiveRequest{ID: id, Keys: true})
			require.NoError(s.t, err)
			assert.Equal(s.t, [][]byte{[]byte("k")}, life.GetKeys())
			_, err = next.LeaseRevoke(s.ctx(), &etcdserverpb.LeaseRevokeRequest{ID: id})
			require.NoError(s.t, err)
			_, err = next.Put(s.ctx(), &etcdserverpb.PutRequest{Key: []byte("k"), Lease: id})
			require.ErrorIs(s.t, err, rpctypes.ErrGRPCLeaseNotFound)
		}
		assert.Zero(s.t, s.do(ops.Status(&pb.GetStatus{})).GetStatus().GetLeases(), "no marker is left")
	})
}

func TestAMarkerIsRenewedWithItsLease(t *testing.T) {
	t.Parallel()
	s := &site{t: t, root: membertest.Start(t, 1).Client()}
	p := s.proxy("a")
	marker := lookUp(&pb.LeaseGet{Id: confinement{prefix: "a"}.markerID(p.grant(7))})
	remaining := func(req *pb.Request) int64 { return s.do(req).GetLease().GetRemainingMs() }
	require.Eventually(t, func() bool { return remaining(marker) < 3600_000-200 }, membertest.Timeout, membertest.Poll)
	_, err := p.keepAlive(7)
	require.NoError(t, err)
	assert.Greater(t, remaining(marker), remaining(lookUp(&pb.LeaseGet{Id: 7})))
}

func TestAPrefixReachesOnlyTheJobsOfTeamsGrantedByName(t *testing.T) {
	forEachCaller(t, func(s *site) {
		ctx := metadata.NewIncomingContext(membertest.Context(s.t), metadata.Pairs(auth.Header, s.token))
		s.leaseWith(1)
		node := &pb.Request{}
		const register = `job_command{register_node{spec{name:"n1" address:"127.0.0.1" agent_id:"1" cpus:1} lease:1}}`
		require.NoError(s.t, prototext.Unmarshal([]byte(register), node))
		s.do(node)
		for _, team := range []string{"a", "b"} {
			s.do(ops.SubmitJob(&pb.JobSpec{Id: team, Team: team, Command: "true", Resources: &pb.JobResources{InstanceCount: 1}}))
		}
		require.NoError(s.t, s.root.AddRole(ctx, "a"))
		require.NoError(s.t, s.root.GrantPermission(ctx, "a", auth.Jobs("a")))
		require.NoError(s.t, s.root.GrantRole(ctx, "root", "a"))
		cfg := s.config("a")
		store := cfg.confine(cfg.relay())
		for _, req := range []*pb.Request{
			ops.GetJob(&pb.GetJob{Id: "b"}), ops.StopJob(&pb.StopJob{Id: "b"}),
			ops.SubmitJob(&pb.JobSpec{Team: "b", Command: "true", Resources: &pb.JobResources{InstanceCount: 1}}),
		} {
			_, err := auth.Do(ctx, store, req)
			require.ErrorIs(s.t, err, client.ErrPermissionDenied, req)
		}
		require.ErrorIs(s.t, meteredFiles{files: cfg.viewOfCaller}.GetCode(ctx, "b", io.Discard), client.ErrPermissionDenied)

		_, err := auth.Do(ctx, store, ops.GetJob(&pb.GetJob{Id: "a"}))
		if s.lend || s.token != "" {
			require.NoError(s.t, err)
		} else {
			require.ErrorContains(s.t, err, "turn access control on, or use a proxy without --prefix")
		}
	})
}
