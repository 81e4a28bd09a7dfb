package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/util/safetext"
)

// invocation is one run of the command line.
type invocation struct {
	stdout, stderr lockedBuffer
	interrupt      context.CancelFunc
	wait           func() (status int)
}

type lockedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// await waits until the buffer holds text, and returns all that it holds.
func (b *lockedBuffer) await(t *testing.T, text string) string {
	t.Helper()
	require.EventuallyWithT(t, func(t *assert.CollectT) { assert.Contains(t, b.String(), text) }, membertest.Timeout,
		membertest.Poll)
	return b.String()
}

func invoke(t *testing.T, stdin string, args ...string) *invocation {
	ctx, interrupt := context.WithTimeout(t.Context(), 2*membertest.Timeout)
	run, status := &invocation{interrupt: interrupt}, make(chan int)
	go func() { status <- Main(ctx, args, strings.NewReader(stdin), &run.stdout, &run.stderr) }()
	run.wait = sync.OnceValue(func() int { return <-status })
	t.Cleanup(func() { run.wait() })
	return run
}

func (run *invocation) prints(t *testing.T, stdout string) {
	t.Helper()
	require.Equal(t, clikit.ExitDone, run.wait(), run.stderr.String())
	assert.Equal(t, stdout, run.stdout.String())
}

func (run *invocation) fails(t *testing.T, status int, message string) {
	t.Helper()
	assert.Equal(t, status, run.wait(), run.stderr.String())
	assert.Contains(t, run.stderr.String(), message)
}

// commandsFor returns a way to run commands against endpoints, with a timeout that suits a loaded machine.
func commandsFor(t *testing.T, endpoints []string) func(args ...string) *invocation {
	return func(args ...string) *invocation {
		return invoke(t, "", slices.Insert(args, 1, "--endpoints="+strings.Join(endpoints, ","), "--timeout=30s")...)
	}
}

func TestKeyCommands(t *testing.T) {
	t.Parallel()
	muster := commandsFor(t, membertest.Start(t, 1).Endpoints())
	watch := muster("watch", "--prefix=trial1", "--from-revision=2")
	wait, get := muster("wait", "trial1/a", "trial1/n"), muster("get", "--wait", "trial10/a")

	muster("set", "--prefix=trial1", "a", "hello").prints(t, "")
	muster("get", "trial1/a").prints(t, "hello\n")
	muster("get", "--prefix=trial1/", "--json", "a").prints(t,
		`{"key":"a","value":"hello","create_revision":2,"mod_revision":2,"version":1}`+"\n")
	muster("add", "trial1/n", "-5", "--json").prints(t, `{"sum":-5}`+"\n")
	muster("add", "trial1/n", "7").prints(t, "2\n")
	wait.prints(t, "")
	muster("cas", "--absent", "trial10/a", "x").prints(t, "x\n")
	get.prints(t, "x\n")
	muster("cas", "trial10/a", "x", "y").prints(t, "y\n")
	loser := muster("cas", "--absent", "trial10/a", "z")
	loser.fails(t, clikit.ExitNo, `"trial10/a" holds "y"`)
	assert.Equal(t, "y\n", loser.stdout.String())

	muster("count", "--prefix=trial1").prints(t, "2\n")
	muster("ls").prints(t, "trial1/a\ntrial1/n\ntrial10/a\n")
	muster("ls", "--values", "trial1").prints(t, "trial1/a\thello\ntrial1/n\t2\n")
	muster("del", "trial1/a").prints(t, "")
	muster("del", "trial1/a").fails(t, clikit.ExitNo, `no key "trial1/a"`)
	muster("get", "trial1/a").fails(t, clikit.ExitNo, `no key "trial1/a"`)
	muster("del", "--all", "--prefix=trial1").prints(t, "1\n")
	muster("ls").prints(t, "trial10/a\n")

	watch.stdout.await(t, "del\tn")
	watch.interrupt()
	watch.prints(t, "2\tset\ta\thello\n3\tset\tn\t-5\n4\tset\tn\t2\n7\tdel\ta\n8\tdel\tn\n")

	late := muster("wait", "--timeout=2s", "--json", "x", "trial10/a", "y")
	late.fails(t, clikit.ExitNo, `still missing: "x", "y"`)
	assert.JSONEq(t, `{"missing":["x","y"]}`, late.stdout.String())
}

func TestLeasedKeyGoesByItself(t *testing.T) {
	t.Parallel()
	muster := commandsFor(t, membertest.Start(t, 1).Endpoints())
	muster("set", "--ttl=2s", "k", "v").prints(t, "")
	muster("watch", "--from-revision=2", "--json", "k").stdout.await(t, `{"deleted":true,"key":"k","mod_revision":3}`)
}

func TestAnyBytesSurviveAndStayText(t *testing.T) {
	t.Parallel()
	const key, value = "bell\a\x1b[2J", "\xef\xbb\xbfa\r\n\x00\xff"
	endpoints := membertest.Start(t, 1).Endpoints()
	muster := commandsFor(t, endpoints)
	invoke(t, value, "set", "--endpoints", endpoints[0], "--timeout=30s", "--file=-", key).prints(t, "")
	muster("get", "--raw", key).prints(t, value)
	muster("ls", "--values").prints(t, `"bell\a\x1b[2J"`+"\t"+`"\ufeffa\r\n\x00\xff"`+"\n")
	muster("ls", "--values", "--json").prints(t,
		`{"key":"bell\u0007\u001b[2J","value_base64":"77u/YQ0KAP8=","create_revision":2,"mod_revision":2,"version":1}`+
			"\n")
	assert.Equal(t, "é \"q\" \\ \\x1b[2J\\r\n\t\\xff\\u202e\ufffd",
		safetext.Lines("é \"q\" \\ \x1b[2J\r\n\t\xff\u202e\ufffd"))
}

func TestBadInputIsNamedAndChangesNothing(t *testing.T) {
	t.Parallel()
	endpoints := membertest.Start(t, 1).Endpoints()
	muster := commandsFor(t, endpoints)
	muster("set", "k", "text").prints(t, "")
	for message, args := range map[string][]string{
		`"k"`:                           {"add", "k", "1"},
		"not a whole number":            {"add", "n", "1.5"},
		"over the limit of 65536":       {"set", strings.Repeat("k", request.MaxKeyBytes+1), "v"},
		"over the limit of 8388608":     {"set", "k", strings.Repeat("v", request.MaxValueBytes+1)},
		"the key is empty":              {"set", "", "v"},
		"lease 12345":                   {"set", "--lease=12345", "k", "v"},
		"shorter than the minimum":      {"set", "--ttl=1ms", "k", "v"},
		"either a VALUE or --file":      {"set", "k"},
		"no such file":                  {"set", "k", "--file", t.TempDir() + "/gone"},
		`unexpected argument "words"`:   {"set", "k", "two", "words"},
		"either KEY OLD NEW or":         {"cas", "k", "v"},
		"--all needs a --prefix":        {"del", "--all", "--prefix="},
		"unknown flag: --recursive":     {"del", "--recursive", "k"},
		"--timeout -1s is negative":     {"del", "--timeout=-1s", "k"},
		"start revision -1 is negative": {"watch", "--from-revision=-1"},
	} {
		muster(args...).fails(t, clikit.ExitBadInput, message)
	}
	invoke(t, strings.Repeat("v", request.MaxValueBytes+1), "set", "--endpoints", endpoints[0], "--file=-", "k").
		fails(t, clikit.ExitBadInput, "over the limit of 8388608")
	invoke(t, "", "gett").fails(t, clikit.ExitBadInput, "Did you mean")
	muster("ls", "--values").prints(t, "k\ttext\n")
}

func TestStatusAndErrorsNameTheMissingMembers(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	cluster := membertest.Start(t, 3)
	muster, leader := commandsFor(t, cluster.Endpoints()), cluster.Leader()
	run := muster("status", "--json")
	require.Equal(t, clikit.ExitDone, run.wait(), run.stderr.String())
	var status struct {
		Healthy bool
		Leader  string
		Members []shownMember
	}
	require.NoError(t, json.Unmarshal([]byte(run.stdout.String()), &status))
	assert.True(t, status.Healthy)
	assert.Len(t, status.Members, 3)
	assert.True(t,
		slices.ContainsFunc(status.Members, func(m shownMember) bool { return m.Leader && m.Name == status.Leader }))

	stopped := []int{(leader + 1) % 3, (leader + 2) % 3}
	cluster.Stop(stopped[0])
	run = muster("status")
	assert.Equal(t, clikit.ExitDone, run.wait())
	assert.Regexp(t, fmt.Sprintf(`(?s)degraded.*\nm%d +\w+ +unreachable`, stopped[0]+1), run.stdout.String())

	cluster.Stop(stopped[1])
	require.Eventually(t, func() bool { return cluster.Server(leader).Health().GetTrouble() != "" },
		membertest.Timeout, membertest.Poll)
	for _, run := range []*invocation{
		muster("status"), muster("set", "--timeout=4s", "k", "v"), muster("wait", "--timeout=4s", "k"),
	} {
		run.fails(t, clikit.ExitNoCluster, "no quorum")
		for _, member := range stopped {
			assert.Contains(t, run.stderr.String(), fmt.Sprint("m", member+1))
		}
	}
}

func TestSilentEndpointIsNoCluster(t *testing.T) {
	t.Parallel()
	silent, err := clientport.Listen(t.Context(), "the test", "127.0.0.1:0")
	require.NoError(t, err)
	defer clientport.CloseAll(silent)
	endpoint := silent[0].Addr().String()
	muster := commandsFor(t, []string{endpoint})
	wait := muster("wait", "k")
	for _, run := range []*invocation{muster("get", "--timeout=1s", "k"), muster("status", "--timeout=1s")} {
		run.fails(t, clikit.ExitNoCluster, endpoint)
	}
	wait.stderr.await(t, "still trying")
	wait.interrupt()
	assert.Equal(t, clikit.ExitInterrupted, wait.wait())
}

func TestEndpointsComeFromTheFlagThenTheEnvironment(t *testing.T) {
	t.Setenv("MUSTER_ENDPOINTS", "a:1, http://b:2\r")
	assert.Equal(t, []string{"a:1", "http://b:2"}, (&clikit.ClusterFlags{}).EndpointsOrDefault())
	assert.Equal(t, []string{"c:3"}, (&clikit.ClusterFlags{Endpoints: []string{"c:3"}}).EndpointsOrDefault())
}
