package web_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

type site struct {
	t              *testing.T
	store          *client.Client
	address, token string
}

func startSite(t *testing.T) *site {
	t.Parallel()
	cluster := membertest.Start(t, 1)
	return &site{t: t, store: cluster.Client(), address: cluster.Endpoints()[0]}
}

func (s *site) get(path string, status int) string {
	s.t.Helper()
	req, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet, "http://"+s.address+path, nil)
	require.NoError(s.t, err)
	req.Header.Set("Authorization", s.token)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(s.t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(s.t, err)
	require.Equal(s.t, status, resp.StatusCode, string(body))
	assert.Contains(s.t, resp.Header.Get("Content-Security-Policy"), "default-src 'none'")
	return string(body)
}

func (s *site) set(value string, keys ...string) {
	values := map[string][]byte{}
	for _, key := range keys {
		values[key] = []byte(value)
	}
	require.NoError(s.t, s.store.MultiSet(s.t.Context(), values))
}

// browse turns every page below a prefix. A folder has its count after it.
func (s *site) browse(prefix string) (listed []string) {
	for from, more := "", true; more; more = from != "" {
		var page struct {
			Data struct {
				Next    string
				Entries []struct {
					Key   string
					Below int
				}
			}
		}
		body := s.get("/ui/api/keys?"+url.Values{"prefix": {prefix}, "from": {from}}.Encode(), http.StatusOK)
		require.NoError(s.t, json.Unmarshal([]byte(body), &page))
		require.LessOrEqual(s.t, len(page.Data.Entries), 50)
		for _, entry := range page.Data.Entries {
			if entry.Below > 0 {
				entry.Key += fmt.Sprint(" ", entry.Below)
			}
			listed = append(listed, entry.Key)
		}
		from = page.Data.Next
	}
	return listed
}

func TestPagesHaveEachKeyOnce(t *testing.T) {
	s := startSite(t)
	var keys, want []string
	for i := range 128 {
		key := "p\xff/" + string([]byte{byte(128 + i)})
		shown := fmt.Sprintf(`p\xff/\x%02x`, 128+i)
		keys, want = append(keys, key), append(want, shown)
		if i%40 == 0 {
			for j := range 70 {
				keys = append(keys, fmt.Sprint(key, "/", j))
			}
			want = append(want, shown+"/ 70")
		}
	}
	s.set("v", append(keys, "q")...)
	assert.Equal(t, want, s.browse(`p\xff/`))
	assert.Equal(t, []string{`p\xff/ 408`, "q"}, s.browse(""))
	assert.Contains(t, s.get(`/ui/api/keys?prefix=%5Cq`, http.StatusBadRequest), "broken escape")
}

func TestHugeKeysAndValuesMakeSmallAnswers(t *testing.T) {
	s := startSite(t)
	for i := range 60 {
		s.set("v", fmt.Sprintf("long/%02d", i)+strings.Repeat("\x00", 60_000))
	}
	assert.Len(t, s.browse("long/"), 60)
	assert.Less(t, len(s.get("/ui/api/keys?prefix=long/", http.StatusOK)), 1<<20)
	s.set(strings.Repeat("€", 2<<20), "text")
	s.set(strings.Repeat("\xff", 8<<20), "binary")
	assert.Less(t, len(s.get("/ui/api/keys", http.StatusOK)), 4<<10)
	assert.Contains(t, s.get("/ui/api/key?key=text", http.StatusOK), `"binary":false`)
	assert.Contains(t, s.get("/ui/api/key?key=text", http.StatusOK), `"shown":65535`)
	assert.Contains(t, s.get("/ui/api/key?key=binary", http.StatusOK), `"shown":4096`)
}

func TestATeamsListsHoldOnlyItsOwn(t *testing.T) {
	s := startSite(t)
	c, ctx := s.store, t.Context()
	must := func(_ any, err error) {
		t.Helper()
		require.NoError(t, err)
	}
	grant := func() client.LeaseID {
		lease, err := c.Grant(ctx, time.Hour)
		require.NoError(t, err)
		return lease
	}
	must(agentcalls.RegisterNode(ctx, c, &pb.NodeSpec{Name: "n1", AgentId: "1", Address: "127.0.0.1", Gpus: 2}, grant()))
	for _, team := range []string{"ours", "theirs"} {
		s.set("RUNNING", team+"/ppo/1/status/w", "shared/"+team)
		for prefix, id := range map[string]string{team: "below", "": team} {
			must(c.WithPrefix(prefix).Do(ctx, ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
				Id: id, Lease: int64(grant()), Offer: &pb.NodeOffer{Host: "h", Ranks: 1}, Settings: &pb.RunSettings{MinNodes: 2, MaxNodes: 2, JoinTimeoutMs: 600_000},
			}}})))
		}
		must(c.SubmitJob(ctx, &pb.JobSpec{
			Id: team + "-job", Team: team, Command: "true", Resources: &pb.JobResources{InstanceCount: 1, GpusPerInstance: 1},
			EnvironmentVariables: map[string]string{"KEY": "hunter2"},
		}))
		must(c.AwaitJob(ctx, &pb.GetJob{Id: team + "-job", Until: pb.JobState_JOB_STATE_STARTING}))
	}
	for _, user := range []string{"root", "ana"} {
		must(nil, c.AddUser(ctx, user, "password"))
		must(nil, c.AddRole(ctx, user))
		must(nil, c.GrantRole(ctx, user, user))
	}
	must(nil, c.GrantPermission(ctx, "ana", client.PrefixPermission(pb.Permission_KIND_READ, "ours")))
	must(nil, c.GrantPermission(ctx, "ana", client.PrefixPermission(pb.Permission_KIND_WRITE, "theirs")))
	must(nil, c.GrantPermission(ctx, "ana", &pb.Permission{Kind: pb.Permission_KIND_READ, Key: []byte("shared/ours")}))
	must(nil, c.GrantPermission(ctx, "ana", &pb.Permission{Kind: pb.Permission_KIND_JOBS, Team: "ours"}))
	must(nil, c.EnableAuth(ctx))

	assert.Contains(t, s.get("/ui", http.StatusOK), "<title>muster</title>")
	s.get("/ui/api/keys", http.StatusUnauthorized)
	var err error
	s.token, err = c.Login(ctx, "ana", "password")
	require.NoError(t, err)
	assert.Equal(t, []string{"ours/ 1", "shared/ 1"}, s.browse(""))
	assert.Equal(t, []string{"shared/ours"}, s.browse("shared/"))
	for path, wanted := range map[string][]string{
		"runs": {`"id":"below","prefix":"ours"`, `"id":"ours","prefix":""`}, "run?id=ours": {`"awaited"`},
		"trials": {`"ours/ppo/1"`}, "trial?name=ours/ppo/1": {"RUNNING"}, "gpus": {"ours-job"}, "job?id=ours-job": {`"starting"`},
	} {
		body := s.get("/ui/api/"+path, http.StatusOK)
		for _, want := range wanted {
			assert.Contains(t, body, want, path)
		}
		assert.NotContains(t, body, "theirs", path)
		assert.NotContains(t, body, "hunter2", path)
	}
}

func TestNoAnswerHasAStorageCredential(t *testing.T) {
	s := startSite(t)
	c, ctx := s.store, t.Context()
	lease, err := c.Grant(ctx, time.Hour)
	require.NoError(t, err)
	_, err = agentcalls.RegisterNode(ctx, c, &pb.NodeSpec{Name: "n1", AgentId: "1", Address: "127.0.0.1", Gpus: 1}, lease)
	require.NoError(t, err)
	for _, spec := range []*pb.JobSpec{{
		Id: "placed", CheckpointStorage: &pb.CheckpointStorage{Type: "s3", Bucket: "b"},
		Secrets: map[string]string{pb.SecretAccessKey: "hunter2", pb.SecretSecretKey: "hunter3"},
	}, {
		Id: "queued", CheckpointStorage: &pb.CheckpointStorage{Type: "azure", Container: "c"},
		Secrets: map[string]string{pb.SecretConnectionString: "AccountKey=hunter4"},
	}} {
		spec.Command, spec.Resources = "true", &pb.JobResources{InstanceCount: 1, GpusPerInstance: 1}
		job, err := c.SubmitJob(ctx, spec)
		require.NoError(t, err)
		assert.NotContains(t, job.String(), "hunter")
		_, err = c.AwaitJob(ctx, &pb.GetJob{Id: "placed", Until: pb.JobState_JOB_STATE_STARTING})
		require.NoError(t, err)
	}
	for path, want := range map[string]string{
		"gpus": `"id":"queued".*"id":"placed"`, "job?id=placed": `"state":"starting"`, "job?id=queued": `"state":"queued"`,
		"keys": `"entries"`, "cluster": `"members"`,
	} {
		body := s.get("/ui/api/"+path, http.StatusOK)
		assert.Regexp(t, want, body, path)
		assert.NotContains(t, body, "hunter", path)
	}
}

func TestTheSearchForTrialsIsBounded(t *testing.T) {
	s := startSite(t)
	fill := func(format string) {
		keys := make([]string, 210_000)
		for i := range keys {
			keys[i] = fmt.Sprintf(format, i)
		}
		s.set("", keys...)
	}
	s.set("RUNNING", "z/ppo/1/status/w")
	fill("a/run/round/store/%d")
	assert.Regexp(t, `"z/ppo/1".*"partial":false`, s.get("/ui/api/trials", http.StatusOK))
	fill("b%d")
	assert.Contains(t, s.get("/ui/api/trials", http.StatusOK), `"partial":true`)
	assert.Regexp(t, `"z/ppo/1".*"partial":false`, s.get("/ui/api/trials?prefix=z", http.StatusOK))
}
