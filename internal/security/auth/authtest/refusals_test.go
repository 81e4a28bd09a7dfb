package authtest

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/prototext"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/frontend/proxy"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed/torchclient"
	pb "github.com/muster/muster/proto/muster/v1"
)

// world is a secured cluster with all that the table speaks of.
type world struct {
	*secured
	tokens map[string]string
	names  *strings.Replacer
}

func startWorld(t *testing.T) *world {
	w := &world{secured: startSecured(t, 1), tokens: map[string]string{}, names: strings.NewReplacer()}
	w.addUser("agent", &pb.Permission{Kind: pb.Permission_KIND_AGENT})
	w.addUser("operator", &pb.Permission{Kind: pb.Permission_KIND_NODES})
	w.addUser("spare", client.PrefixPermission(pb.Permission_KIND_READWRITE, "a"))
	for _, user := range []string{"root", "ana", "bob", "agent", "operator", "spare"} {
		w.tokens[user] = w.token(user)
	}
	w.must(w.root.SetPassword(w.ctx, "spare", "changed")) // which ends its token

	var names []string
	for name, user := range map[string]string{"LEASE": "ana", "SPARE": "ana", "AGENT_LEASE": "agent"} {
		id := w.do(user, `lease_grant{ttl_ms:600000}`).GetLease().GetId()
		names = append(names, "$"+name, fmt.Sprint(id), "$HEX_"+name, fmt.Sprintf("%x", id))
	}
	w.names = strings.NewReplacer(names...)
	w.do("ana", `prefix:"a" txn{success{put{key:"k" lease:$LEASE}} success{put{key:"doomed/k"}} success{push{key:"q"}}}`)
	w.do("ana", `prefix:"a" rendezvous_command{arrive{name:"gate" size:1 ranks:0}}`)
	view := w.do("ana", `prefix:"a" rendezvous_command{join{`+joinRun+` lease:$LEASE}}`).GetRendezvous().GetView()
	require.NotNil(t, view.GetAssignment())
	w.names = strings.NewReplacer(append(names, "$REF", prototext.Format(view.GetRef()), "$FENCE", prototext.Format(view.GetAssignment().GetFence()))...)
	w.do("agent", `job_command{register_node{spec{name:"n1" address:"127.0.0.1" agent_id:"1" cpus:1} lease:$AGENT_LEASE}}`)
	w.do("ana", `job_command{submit{id:"a-job" `+jobSpec+`}}`)
	w.do("ana", `job_query{get_job{id:"a-job" until:JOB_STATE_STARTING}}`)
	return w
}

func (w *world) do(user, text string) *pb.Response {
	response, err := w.root.WithToken(w.tokens[user]).Do(w.ctx, w.parse("muster.v1.Request", text, "").(*pb.Request))
	require.NoError(w.t, err, text)
	return response
}

// contents is all that a refused call must leave alone.
func (w *world) contents() (parts []string) {
	for _, read := range []string{
		`txn{success{range{end:"\0"}} success{queue_length{key:"a/q"}}}`, `auth_query{list_users:true}`, `job_query{list_jobs{}}`, `job_query{list_teams{}}`,
		`prefix:"a" rendezvous_query{get_barrier{name:"gate"}}`, `prefix:"a" rendezvous_query{await_view{ref{$REF}}}`, `list_members{}`,
	} {
		parts = append(parts, w.do("root", read).String())
	}
	status := w.do("root", `get_status{}`).GetStatus()
	return append(parts, fmt.Sprint(status.GetLeases(), status.GetCompactedRevision(), status.GetAlarms()))
}

var (
	noCredential  = regexp.MustCompile(`user name is empty|the call names no user`)
	badCredential = regexp.MustCompile(`invalid auth token|the token is not valid`)
	denied        = regexp.MustCompile(`permission denied`)
	unimplemented = regexp.MustCompile(`code = Unimplemented|^501 `)
	refused       = regexp.MustCompile(noCredential.String() + "|" + badCredential.String() + "|" + denied.String())
)

func (w *world) attempt(d entryPoint, token string, timeout time.Duration) string {
	ctx, cancel := context.WithTimeout(w.ctx, timeout)
	defer cancel()
	return d.attempt(ctx, token)
}

func (w *world) expect(d entryPoint, token string, answer *regexp.Regexp, caller string) {
	assert.Regexp(w.t, answer, w.attempt(d, token, membertest.Timeout), "%s, by %s", d.label, caller)
}

func (w *world) expectAdmitted(d entryPoint, user string) {
	timeout := membertest.Timeout
	if d.quirks&blocks != 0 {
		timeout = 200 * time.Millisecond
	}
	answer, _, _ := strings.Cut(w.attempt(d, w.tokens[user], timeout), "MUSTSNAP") // a backup holds others' refusals
	assert.NotRegexp(w.t, refused, answer, "%s, by %q", d.label, user)
	assert.NotRegexp(w.t, unimplemented, answer, d.label)
	if d.quirks&blocks == 0 {
		assert.NotRegexp(w.t, "deadline exceeded|timed out", answer, d.label)
	}
}

// proxyEntryPoints serves them from a proxy that is itself root, so that it has the most to give away.
func (w *world) proxyEntryPoints(cfg proxy.Config) []entryPoint {
	entryPoints := w.entryPointsAt(w.startProxy(cfg).RPCAddr)
	for i := range entryPoints {
		if entryPoints[i].quirks&memberOnly != 0 {
			entryPoints[i].who = unserved
		}
	}
	return entryPoints
}

func TestEveryCallRefusesUnauthenticatedCallers(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	w := startWorld(t)
	entryPoints := slices.Concat(w.requestEntryPoints(), w.entryPointsAt(w.Endpoints()[0]), w.proxyEntryPoints(proxy.Config{Store: w.root}))
	t.Logf("%d ways in", len(entryPoints))
	_, expiry, _ := strings.Cut(w.tokens["root"], ".")
	wrong := map[string]string{"a made-up token": "AAAAAAAAAAAAAAAAAAAAAAAAAA." + expiry, "an ended token": w.tokens["spare"]}

	before := w.contents()
	for _, d := range entryPoints {
		switch d.who {
		case anyone:
			continue
		case unserved:
			w.expect(d, "", unimplemented, "nobody")
			continue
		case anyUser:
		default:
			w.expect(d, w.tokens["bob"], denied, "another team")
		}
		w.expect(d, "", noCredential, "nobody")
		for caller, token := range wrong {
			w.expect(d, token, badCredential, caller)
		}
	}
	require.Equal(t, before, w.contents())

	// A refusal proves nothing unless the same call is let through for someone.
	for _, d := range entryPoints {
		switch {
		case d.who == unserved || d.quirks&final != 0:
		case d.who == anyone:
			w.expectAdmitted(d, "")
		case d.who == anyUser:
			w.expectAdmitted(d, "bob")
		default:
			w.expectAdmitted(d, d.who)
		}
	}
}

func TestListsShowOnlyWhatTheCallerMaySee(t *testing.T) {
	t.Parallel()
	w := startWorld(t)
	for user, jobs := range map[string]int{"ana": 1, "bob": 0, "operator": 1} {
		assert.Len(t, w.do(user, `job_query{list_jobs{}}`).GetJobs().GetJobs().GetJobs(), jobs, user)
	}
	for user, leases := range map[string]int{"ana": 2, "bob": 0, "root": 3} {
		assert.Len(t, w.do(user, `list_leases{}`).GetLeases().GetLeases(), leases, user)
	}
	job, err := w.root.Job(w.ctx, "a-job")
	require.NoError(t, err)
	assert.Equal(t, "ana", job.GetOwner())

	// Neither keys nor nodes give the right to run code.
	w.addUser("keys", client.PrefixPermission(pb.Permission_KIND_READWRITE, ""))
	for _, user := range []string{"keys", "agent", "operator"} {
		_, err := w.as(user).SubmitJob(w.ctx, job.GetSpec())
		assert.ErrorIs(t, err, client.ErrPermissionDenied, user)
	}
}

func TestALentIdentityStaysInItsNamespace(t *testing.T) {
	t.Parallel()
	w := startWorld(t)
	for _, d := range w.proxyEntryPoints(proxy.Config{Store: w.root.WithPrefix("lent"), LendIdentity: true}) {
		onKeys := strings.Contains(d.name, "/Range") // which the prefix confines
		if (d.who == "root" && !onKeys) || strings.Contains(d.message, "$SPARE") || strings.HasSuffix(d.name, "KeepAlive") {
			w.expect(d, "", denied, "a caller with root's identity lent")
		} else if strings.HasSuffix(d.name, "/Put") || strings.HasSuffix(d.name, "/Set") || strings.HasSuffix(d.name, "/LeaseGrant") {
			w.expectAdmitted(d, "")
		}
	}
	missing, err := w.root.Missing(w.ctx, "lent/a/x", "a/x")
	require.NoError(t, err)
	assert.Equal(t, []string{"a/x"}, missing)
}

func TestTCPStoreActsAsItsProxy(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 1)
	add := func(store *client.Client) error {
		torch, err := torchclient.Dial(s.ctx, s.startProxy(proxy.Config{Store: store.WithPrefix("a")}).TorchAddr)
		if err != nil {
			return err
		}
		defer torch.Close()
		_, err = torch.Add("n", 1)
		return err
	}
	assert.Error(t, add(s.Client()))
	assert.Error(t, add(s.connect(client.Config{User: "ana", Password: "wrong"})))
	assert.Error(t, add(s.as("bob")))
	assert.NoError(t, add(s.as("ana")))
	count, err := s.root.Get(s.ctx, "a/job//n")
	require.NoError(t, err)
	assert.Equal(t, "1", string(count.Value))
}
