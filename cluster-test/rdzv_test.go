package clustertest

import (
	"encoding/json"
	"net"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/launch/runview"
)

// waitShown waits until "muster rdzv show job" matches a pattern, and returns its output.
func (c *cluster) waitShown(pattern string, flags ...string) (shown string) {
	c.t.Helper()
	eventually(c.t, "the run shows "+pattern, func() bool {
		output, _ := c.muster(append([]string{"rdzv", "show", "job"}, flags...)...).Output()
		shown = string(output)
		return regexp.MustCompile(pattern).MatchString(shown)
	})
	return shown
}

func TestRdzvShowsARunsLife(t *testing.T) {
	t.Parallel()
	const prefix = "--prefix=team"
	j := startCluster(t, 3).job(`if [ $MUSTER_ROUND = 1 ] && [ $NODE = b ]; then printf 'out of \033[31mmemory\n'; exit 3; fi; gate end`,
		prefix, "--nnodes", "2", "--max-restarts", "1")
	assert.Equal(t, outcome{0, "", "muster rdzv list: there are no runs\n"}, run(t, j.muster("rdzv", "list")))

	a := j.node("a", "--node-rank", "0", "--nproc-per-node", "2")
	j.waitShown(`Awaited: +1 of at least 2 nodes joined \(a\); absent: node rank 1\n`, prefix)
	b := j.node("b", "--node-rank", "1")
	store := b.waitLine(`round 2 of .* the store is at (\S+)`)[1]
	spare := j.node("c")
	j.node("d", "--health-check", "echo no GPU; false")

	rank, err := net.Dial("tcp", store)
	require.NoError(t, err)
	defer rank.Close()
	const validate, waitForOneKey = "\x00\xce\xf7\x85\x3c", "\x06\x01\x00\x00\x00\x00\x00\x00\x00"
	_, err = rank.Write([]byte(validate + waitForOneKey + "\x08\x00\x00\x00\x00\x00\x00\x00/nccl/id"))
	require.NoError(t, err)

	shown := j.waitShown(`(?s)spare.*sitting out.*BLOCKED`, prefix)
	for _, line := range []string{
		`State: +running for [\dms.]+`,
		`Round: +2, with world size 3`,
		`0 +a +127.0.0.1 +0-1 +[\d.]+s ago +member`,
		`- +c +127.0.0.1 +- +[\d.]+s ago +spare`,
		`- +d .* sitting out: its health check exited with status 1: no GPU`,
		`/nccl/id +[\dms.]+ +a`,
		`1 +2 +[\dms.]+ +rank 2 on b exited with status 3`,
		`  \| out of \\x1b\[31mmemory`,
	} {
		assert.Regexp(t, "(?m)^"+line+"$", shown)
	}
	t.Log("\n" + shown)
	var detail runview.Detail
	require.NoError(t, json.Unmarshal([]byte(j.waitShown(`"blocked":\[{"key":"/nccl/id"`, prefix, "--json")), &detail))
	assert.Equal(t, "rank_failed", detail.History[0].Cause)
	assert.EqualValues(t, 2, *detail.Nodes[1].FirstRank)
	assert.Regexp(t, `\njob +team +running +[\dms.]+ +2 +2 of 2 +1 +3 +1 of 1\n$`, run(t, j.muster("rdzv", "list")).stdout)

	missing := run(t, j.muster("rdzv", "show", "job"))
	assert.Equal(t, 1, missing.status)
	assert.Contains(t, missing.stderr, `there is no run "job"`)

	j.open("end")
	for _, node := range []*process{a, b, spare} {
		node.succeed()
	}
	assert.Contains(t, run(t, j.muster("rdzv", "list", "--json")).stdout, `{"id":"job","prefix":"team","state":"succeeded",`)
}
