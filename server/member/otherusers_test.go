package member_test

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/frontend/eggroll"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/testkit/eggrollclient"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/testkit/otheruser"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/member"
	"github.com/muster/muster/transport/greeting"
)

func putOverHTTP(t *testing.T, address, key string) (status int, body string) {
	put, err := json.Marshal(map[string][]byte{"key": []byte(key)})
	require.NoError(t, err)
	response, err := http.Post("http://"+address+"/v3/kv/put", "application/json", bytes.NewReader(put))
	require.NoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return response.StatusCode, string(text)
}

func TestTheEmbeddedMemberRefusesOtherUsers(t *testing.T) {
	ctx := membertest.Context(t)
	lone, stop, err := member.StartTemporary(ctx)
	require.NoError(t, err)
	defer func() { require.NoError(t, stop()) }()
	own := lone.Endpoints()[0]
	other := otheruser.Relay(t, own)

	_, err = etcdserverpb.NewKVClient(membertest.Dial(t, other)).Range(ctx, &etcdserverpb.RangeRequest{Key: []byte("k")})
	assert.Equal(t, codes.PermissionDenied, status.Code(err), err)
	code, body := putOverHTTP(t, other, "k")
	assert.Equal(t, http.StatusForbidden, code)
	assert.Contains(t, body, "another user of this machine (uid 65534")
	code, body = putOverHTTP(t, own, "k")
	assert.Equal(t, http.StatusOK, code, body)
}

func TestAnotherUserOfAMemberOnLoopbackKeepsKeysButRunsNoCode(t *testing.T) {
	cluster, ctx := membertest.Start(t, 1), membertest.Context(t)
	relay := otheruser.Relay(t, cluster.Endpoints()[0])
	login := client.Config{Endpoints: cluster.Endpoints(), User: "root", Password: "secret"}
	owner := membertest.Connect(t, login)
	login.Endpoints = []string{relay}
	other := membertest.Connect(t, login)
	require.NoError(t, other.AddUser(ctx, "root", "secret"))
	require.NoError(t, other.GrantRole(ctx, "root", "root"))

	put := func(prefix, key string) *pb.Request {
		req := ops.Batch(&pb.Op{Op: &pb.Op_Put{Put: &pb.PutOp{Key: []byte(key)}}})
		req.Prefix = []byte(prefix)
		return req
	}
	submit := func() *pb.Request {
		spec := &pb.JobSpec{Command: "id", Resources: &pb.JobResources{InstanceCount: 1}}
		return &pb.Request{Body: &pb.Request_JobCommand{JobCommand: &pb.JobCommand{Command: &pb.JobCommand_Submit{Submit: spec}}}}
	}
	nested := ops.Batch(&pb.Op{Op: &pb.Op_Txn{Txn: &pb.Txn{Failure: put("", "muster/jobs/j/k").GetTxn().GetSuccess()}}})
	for _, req := range []*pb.Request{
		submit(), put("", "muster/jobs/j/k"), put("muster", "jobs/j/k"), put("muster/jobs/j", "k"), nested,
		auth.Command(&pb.AuthCommand{Action: pb.AuthCommand_ACTION_ENABLE}),
	} {
		_, err := other.Do(ctx, req)
		require.ErrorIs(t, err, client.ErrPermissionDenied, req)
		require.ErrorContains(t, err, "--unsafe-open-jobs")
		_, err = other.Do(ctx, put("muster", "jobs-of-mine")) // a refusal holds up no later write
		require.NoError(t, err)
	}
	_, err := etcdserverpb.NewKVClient(membertest.Dial(t, relay)).Put(ctx, &etcdserverpb.PutRequest{Key: []byte("muster/jobs/j/k")})
	assert.Equal(t, codes.PermissionDenied, status.Code(err), err)
	_, err = eggrollclient.Job{Conn: membertest.Dial(t, relay), ID: "j"}.Submit(ctx, &eggrollpb.SubmitJobRequest{
		JobType: "deepspeed", WorldSize: 1, Options: map[string]string{eggroll.ScriptOption: "/train.py"},
	})
	require.ErrorContains(t, err, "another user of this machine")
	for _, c := range []struct {
		address, key string
		want         int
	}{
		{relay, "muster/jobs/j/k", http.StatusForbidden}, {relay, "k", http.StatusOK}, {cluster.Endpoints()[0], "muster/jobs/j/k", http.StatusOK},
	} {
		code, body := putOverHTTP(t, c.address, c.key)
		assert.Equal(t, c.want, code, body)
	}

	lease, err := owner.Grant(ctx, time.Hour)
	require.NoError(t, err)
	_, err = agentcalls.RegisterNode(ctx, owner, &pb.NodeSpec{Name: "n1", Address: "127.0.0.1", AgentId: "1", Cpus: 1}, lease)
	require.NoError(t, err)
	_, err = owner.Do(ctx, submit())
	require.NoError(t, err)
	require.NoError(t, owner.EnableAuth(ctx))
	_, err = other.Do(ctx, submit())
	assert.NoError(t, err, "under access control, a caller is whoever its credential names")
}

func TestAPeerPortOnLoopbackAnswersNoOtherUser(t *testing.T) {
	cluster := membertest.Start(t, 1)
	conn := otheruser.Dial(t, cluster.PeerAddress(0))
	require.NoError(t, conn.SetDeadline(time.Now().Add(membertest.Timeout)))
	_ = greeting.Hello{Protocol: 1, From: 1}.Write(conn) // it may be closed already
	answer, _ := io.ReadAll(conn)
	assert.Empty(t, answer)
}
