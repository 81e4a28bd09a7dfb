package cli

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/util/ports"
)

func TestMemberCommands(t *testing.T) {
	t.Parallel()
	cluster := membertest.Start(t, 1)
	member := func(args ...string) *invocation {
		return invoke(t, "",
			append(append([]string{"member"}, args...), "--timeout=30s", "--endpoints="+cluster.Endpoints()[0])...)
	}
	output := func(args ...string) string {
		run := member(args...)
		require.Equal(t, clikit.ExitDone, run.wait(), run.stderr.String())
		return run.stdout.String()
	}
	unused := func() string {
		port, err := ports.Reserve()
		require.NoError(t, err)
		t.Cleanup(port.Release)
		return "http://" + port.Addr
	}
	first, second := unused(), unused()
	member("add", "b", "--learner", "--peer-urls", first).
		prints(t, "--name b --initial-cluster m1=http://"+cluster.PeerAddress(0)+",b="+first+
			" --initial-cluster-state existing\n")
	member("add", "b", "--peer-urls", second).fails(t, clikit.ExitBadInput, "already has a member b")
	member("add", "c").fails(t, clikit.ExitBadInput, "--peer-urls is missing")
	member("add", "c,d", "--peer-urls", second).fails(t, clikit.ExitBadInput, "a comma")
	member("promote", "b").fails(t, clikit.ExitNo, "has not caught up")
	member("remove", "m1").fails(t, clikit.ExitNo, "the only one that votes")
	member("remove", "c").fails(t, clikit.ExitNo, `no member "c", only m1, b`)
	assert.Regexp(t, `(?m)^m1 +\w+ +leader .*\nb +\w+ +unstarted +- +`+first, output("list"))

	var moved shownMember
	require.NoError(t, json.Unmarshal([]byte(output("update", "b", "--peer-urls", second, "--json")), &moved))
	assert.Equal(t,
		shownMember{Name: "b", ID: moved.ID, Learner: true, ClientURLs: []string{}, PeerURLs: []string{second}}, moved)
	member("remove", moved.ID).prints(t, "")
	assert.NotContains(t, output("list"), moved.ID)
}

// shownMember is a member as --json shows it.
type shownMember struct {
	Name, ID        string
	Leader, Learner bool
	ClientURLs      []string `json:"client_urls"`
	PeerURLs        []string `json:"peer_urls"`
}
