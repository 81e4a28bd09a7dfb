package clustertest

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/tools/testbed"
)

// job starts the nodes of one "muster run" job. Its ranks run a shell script, in
// which $DIR is a directory that all share, $NODE is the node's name, and
// "gate NAME" waits for the test to open that gate.
type job struct {
	*cluster
	dir    string
	script string
	flags  []string
}

func (c *cluster) job(script string, flags ...string) *job {
	return &job{c, c.t.TempDir(), script, flags}
}

func (j *job) args(name string, flags []string) []string {
	prelude := `DIR=$0 NODE=$1; gate() { until [ -e "$DIR/$1" ]; do sleep 0.05; done; }; echo "pid $$ in round $MUSTER_ROUND"; `
	return slices.Concat([]string{"run", "--rdzv-id", "job", "--node-name", name}, j.flags, flags,
		[]string{"--", "sh", "-c", prelude + j.script, j.dir, name})
}

// node starts a node. Its flags override the job's.
func (j *job) node(name string, flags ...string) *process {
	j.t.Helper()
	return start(j.t, j.muster(j.args(name, flags)...))
}

func (j *job) nodeOn(host *testbed.Host, flags ...string) *process {
	j.t.Helper()
	return start(j.t, j.musterOn(host, j.args(host.Name, flags)...))
}

// nodeApart starts a node that the faults of the members' client links do not touch.
func (j *job) nodeApart(name string, flags ...string) *process {
	j.t.Helper()
	return j.node(name, append(flags, "--endpoints", strings.Join(j.HostEndpoints(), ","))...)
}

func (j *job) write(name, text string) {
	j.t.Helper()
	require.NoError(j.t, os.WriteFile(filepath.Join(j.dir, name), []byte(text), 0o600))
}

func (j *job) open(gate string) { j.write(gate, "") }

// rankPID waits for one of a node's ranks to start in a round, and returns its process id.
func (p *process) rankPID(round int) int {
	p.t.Helper()
	pid, err := strconv.Atoi(p.waitLine(`pid (\d+) in round ` + strconv.Itoa(round) + `$`)[1])
	require.NoError(p.t, err)
	return pid
}

func requireGone(t *testing.T, pid int) {
	t.Helper()
	eventually(t, "process "+strconv.Itoa(pid)+" is gone", func() bool { return syscall.Kill(pid, 0) != nil })
}

// allMatches returns the first group of each match of pattern in text.
func allMatches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}
