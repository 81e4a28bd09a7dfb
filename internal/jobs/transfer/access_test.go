package transfer_test

import (
	"io"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (l *lab) login(user string, may *pb.Permission) *client.Client {
	require.NoError(l.t, l.user.AddUser(l.ctx, user, "password"))
	require.NoError(l.t, l.user.AddRole(l.ctx, user))
	require.NoError(l.t, l.user.GrantPermission(l.ctx, user, may))
	require.NoError(l.t, l.user.GrantRole(l.ctx, user, user))
	return membertest.Connect(l.t, client.Config{Endpoints: l.Endpoints(), User: user, Password: "password"})
}

func TestFilesAreForThoseWhoMaySeeTheJob(t *testing.T) {
	t.Parallel()
	l := newLab(t)
	owner, other := l.login("owner", auth.Jobs("default")), l.login("other", auth.Jobs("rivals"))
	agent, reader := l.login("agent", auth.Agent),
		l.login("reader", client.PrefixPermission(pb.Permission_KIND_READ, "p"))
	a, _ := l.run(specOf("job"))
	l.append(a.Log(0), "private\n")
	l.nodes["a"].stop()
	require.NoError(t, l.user.AddUser(l.ctx, "root", "password"))
	require.NoError(t, l.user.GrantRole(l.ctx, "root", "root"))
	require.NoError(t, l.user.EnableAuth(l.ctx))
	l.serve("a", agent)

	// The owner's program may itself be serving a call, whose token is not for muster.
	serving := metadata.NewIncomingContext(l.ctx, metadata.Pairs("authorization", "Bearer foreign"))
	read := transcript{ranks: map[int]string{}}
	require.NoError(t, owner.JobLogs(serving, "job", client.LogOptions{Ranks: []int{0}}, read.add))
	assert.Equal(t, "private\n", read.of(0))

	source := t.TempDir()
	l.append(filepath.Join(source, "train.py"), "pass")
	_, err := owner.SubmitFolder(l.ctx, specOf("coded"), source)
	require.NoError(t, err)
	assert.NoError(t, owner.GetCode(l.ctx, "coded", io.Discard))
	assert.NoError(t, agent.GetCode(l.ctx, "coded", io.Discard))

	query := &pb.FileQuery{
		Job: "job", Node: "a", Path: []byte(workspace.Dir("").Log(0)),
		Query: &pb.FileQuery_Read{Read: &pb.ReadFile{Length: 99}},
	}
	for c, refusal := range map[*client.Client]error{other: client.ErrPermissionDenied,
		reader: client.ErrPermissionDenied, l.user: client.ErrUnauthenticated} {
		_, err := c.QueryFiles(l.ctx, query)
		assert.ErrorIs(t, err, refusal)
		assert.ErrorIs(t, c.GetCode(l.ctx, "coded", io.Discard), refusal)
		assert.ErrorIs(t, agentcalls.ServeFiles(l.ctx, c, "a", workspace.Dir(source).Answer), refusal)
	}
	_, err = reader.PutCode(l.ctx, strings.NewReader("x"), 1)
	assert.ErrorIs(t, err, client.ErrPermissionDenied)
}
