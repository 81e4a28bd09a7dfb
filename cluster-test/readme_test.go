package clustertest

import (
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
)

// reader has what the README asks for and no more: a fresh clone, Go, and a
// Python environment with torch, on a host whose ports are free and an empty home.
type reader struct {
	t     *testing.T
	host  *testbed.Host
	clone string
	env   []string
}

func newReader(t *testing.T) *reader {
	t.Helper()
	torch := needs.Torch(t)
	host := startHosts(t, "laptop")[0]
	output := func(cmd *exec.Cmd) string {
		printed, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s: %s", cmd, printed)
		return strings.TrimSpace(string(printed))
	}

	// With a cold cache, compiling takes longer than any command is given. pip compiles without cgo.
	binary(t)
	output(withEnv(exec.Command("go", "build", "-trimpath", moduleRoot+"/internal/cli"), "CGO_ENABLED=0"))

	// On this host alone a copy hides the checkout. Go's cache goes by the path, and so still serves.
	checkout, err := filepath.Abs(moduleRoot)
	require.NoError(t, err)
	entries, err := os.ReadDir(checkout)
	require.NoError(t, err)
	clone := t.TempDir()
	for _, entry := range entries {
		if name := entry.Name(); !strings.HasPrefix(name, ".") && name != "bin" && name != "dist" {
			output(exec.Command("cp", "-R", filepath.Join(checkout, name), clone))
		}
	}
	output(host.Command("mount", "--no-mtab", "--bind", clone, checkout))

	// An environment of the reader's own, which borrows torch, pip and setuptools.
	venv := t.TempDir()
	const packages = "import sysconfig; print(sysconfig.get_path('purelib'))"
	output(exec.Command(torch, "-m", "venv", "--without-pip", venv))
	own, borrowed := output(exec.Command(venv+"/bin/python", "-c", packages)), output(exec.Command(torch, "-c", packages))
	require.NoError(t, os.WriteFile(filepath.Join(own, "torch.pth"), []byte(borrowed), 0o600))

	env := []string{
		"HOME=" + t.TempDir(), "TMPDIR=" + t.TempDir(),
		"PATH=" + venv + "/bin:" + output(exec.Command("go", "env", "GOROOT")) + "/bin:/usr/bin:/bin",
		"GOPROXY=off", "PIP_NO_INDEX=1", "PIP_NO_BUILD_ISOLATION=0", // 0 turns isolation off
	}
	for _, name := range []string{"GOCACHE", "GOMODCACHE", "GOFLAGS", "CGO_ENABLED"} {
		env = append(env, name+"="+output(exec.Command("go", "env", name)))
	}
	return &reader{t, host, clone, env}
}

// terminal is a shell that ends at the first command that fails.
type terminal struct {
	*process
	keys  io.Writer
	typed int
}

func (r *reader) openTerminal() *terminal {
	r.t.Helper()
	cmd := r.host.Command("bash", "-euo", "pipefail")
	cmd.Dir, cmd.Env = moduleRoot, r.env
	keys, err := cmd.StdinPipe()
	require.NoError(r.t, err)
	return &terminal{process: start(r.t, cmd), keys: keys}
}

func (term *terminal) begin(commands string) {
	term.typed++
	_, err := fmt.Fprintf(term.keys, "{\n%s\n}; echo prompt %d\n", commands, term.typed)
	require.NoError(term.t, err)
}

// enter types commands, waits for the next prompt, and returns the standard output meanwhile.
func (term *terminal) enter(commands string) string {
	term.t.Helper()
	before := len(term.Stdout())
	term.begin(commands)
	term.waitLine(fmt.Sprintf(`^prompt %d$`, term.typed))
	return term.Stdout()[before:]
}

func TestREADMEsRecipesWorkAsTyped(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	unread := shellBlocks(t, "README.md")
	next := func(heading string) string {
		require.NotEmpty(t, unread[heading], "the README has no more commands under %q", heading)
		block := unread[heading][0]
		unread[heading] = unread[heading][1:]
		return block
	}
	user := newReader(t)

	runIt, testIt, _ := strings.Cut(next("muster"), "\n")
	require.Regexp(t, `^make test +#.*\n$`, testIt, "that is what runs this test")
	dev := user.openTerminal()
	dev.begin(runIt)
	dev.waitLine("A cluster of three is running")
	term := user.openTerminal()
	term.enter(next("Three recipes"))

	trainThroughTheKill(t, dev, term, next("Train through the death of the leader"), next("Train through the death of the leader"))
	keepAReaLsNames(t, term, next("Replace etcd for AReaL"))

	verdict := term.enter(next("Break it"))
	assert.Regexp(t, `(?m)^PASS: 3 members of muster, .* [1-9]\d* faults?`, verdict)
	assert.FileExists(t, filepath.Join(user.clone, "muster-chaos.html"))

	assert.Empty(t, slices.Concat(slices.Collect(maps.Values(unread))...), "the README has commands that no test types")
	require.NoError(t, syscall.Kill(-dev.PID(), syscall.SIGINT))
	dev.wait()
	assert.NoFileExists(t, filepath.Join(user.clone, "muster-leader.pid"))
}

func trainThroughTheKill(t *testing.T, dev, term *terminal, train, kill string) {
	term.enter(train)
	term.waitLine(`step \d+: loss`)
	name, pid := leaderOfDev(dev.process)
	status := term.enter(kill)
	assert.False(t, running(pid), "the leader has survived")
	require.NotContains(t, term.Stdout(), "finished", "the kill came too late to show anything")
	assert.Regexp(t, `(?s)State: +running.*Round: +1,.*Leader: +m\d`, status)
	assert.NotRegexp(t, `Leader: +`+name, status)

	// Unlike a bare "wait", this fails if a launcher does.
	afterwards := term.enter(`for node in $(jobs -p); do wait "$node"; done`)
	assert.Contains(t, afterwards, "step 200: loss")
	weights := allMatches(`of 2 finished: .* weights (\w+)`, afterwards)
	require.Len(t, weights, 2)
	assert.Equal(t, weights[0], weights[1])
	assert.Len(t, allMatches(`(starts) after step`, term.Stdout()), 2, "no rank may restart")
}

func keepAReaLsNames(t *testing.T, term *terminal, recipe string) {
	shown := term.enter(recipe)
	assert.Regexp(t, `actor/0 .* 10\.0\.0\.6:8000`, shown)
	assert.Regexp(t, `(?m)^[0-9a-f]{8} +10\.0\.0\.9:30000`, shown)

	// In this shell, a module of AReaL's name must now be given the cluster.
	const standIn = `
class NameEntryExistsError(Exception): ...
class NameEntryNotFoundError(Exception): ...
def reconfigure(config):
    global DEFAULT_REPOSITORY
    DEFAULT_REPOSITORY = make_repository(config)
`
	dir := t.TempDir()
	require.NoError(t, os.MkdirAll(filepath.Join(dir, "areal/utils"), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "areal/utils/name_resolve.py"), []byte(standIn), 0o600))
	const lookUp = `from areal.utils import name_resolve as n; print(n.DEFAULT_REPOSITORY.get("alice/ppo/trial1/workers/actor/0"))`
	assert.Contains(t, term.enter(fmt.Sprintf("PYTHONPATH=%s python -c '%s'", dir, lookUp)), "10.0.0.6:8000\n")
}
