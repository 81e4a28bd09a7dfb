package cli

import (
	"bytes"
	"encoding/json"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/ports"
)

func serveIn(t *testing.T, dir string, flags ...string) *invocation {
	return invoke(t, "", append([]string{
		"serve", "--data-dir", dir, "--listen-client-urls=http://127.0.0.1:0", "--listen-peer-urls=http://127.0.0.1:0",
	}, flags...)...)
}

func announcedEndpoints(t *testing.T, output *lockedBuffer, label string) []string {
	t.Helper()
	return strings.Split(regexp.MustCompile(label + `"?([\d.:,]+)`).FindStringSubmatch(output.await(t, label))[1], ",")
}

func TestServeKeepsItsDataAndGuardsItsPortAndDirectory(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	first := serveIn(t, dir)
	endpoints := announcedEndpoints(t, &first.stderr, "endpoints=")
	commandsFor(t, endpoints)("set", "k", "precious").prints(t, "")
	commandsFor(t, endpoints)("set", "later", "v").prints(t, "")

	serveIn(t, dir).fails(t, clikit.ExitBadInput, "in use")
	serveIn(t, t.TempDir(), "--listen-client-urls=http://"+endpoints[0]).
		fails(t, clikit.ExitBadInput, "cannot listen for clients on "+endpoints[0]+": address already in use")
	first.interrupt()
	first.prints(t, "")

	damaged := filepath.Join(t.TempDir(), "copy")
	require.NoError(t, os.CopyFS(damaged, os.DirFS(dir)))
	replaceInFiles(t, damaged, "precious", "precio\x00s")
	refused := serveIn(t, damaged)
	assert.NotEqual(t, clikit.ExitDone, refused.wait())
	assert.Contains(t, refused.stderr.String(), "damaged")

	second := serveIn(t, dir)
	commandsFor(t, announcedEndpoints(t, &second.stderr, "endpoints="))("get", "k").prints(t, "precious\n")
}

func replaceInFiles(t *testing.T, dir, old, replacement string) {
	t.Helper()
	replaced := false
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(path)
		if err != nil || !bytes.Contains(data, []byte(old)) {
			return err
		}
		replaced = true
		return os.WriteFile(path, bytes.ReplaceAll(data, []byte(old), []byte(replacement)), 0o600)
	}))
	require.True(t, replaced, "no file holds %q", old)
}

func TestServeStartsNoEmptyStoreBesideEtcdsDefaultDirectory(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.MkdirAll("default.etcd/member/snap", 0o700))
	serveIn(t, "").fails(t, clikit.ExitBadInput, "default.etcd: it holds etcd's data")
	assert.NoDirExists(t, "default.muster")
}

func TestServeAsExistingNeedsItsDirectoryOrAClusterToJoin(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "data")
	serveIn(t, dir, "--initial-cluster-state=existing").fails(t, clikit.ExitBadInput,
		"names no other through which to join")
	assert.NoDirExists(t, dir)
	for _, state := range []string{"new", "existing"} {
		member := serveIn(t, dir, "--initial-cluster-state="+state)
		member.stderr.await(t, "listening for clients")
		member.interrupt()
		member.prints(t, "")
	}
}

func TestServeSaysWhyItCannotJoinAndStopsWhenInterrupted(t *testing.T) {
	t.Parallel()
	absent, err := ports.Reserve()
	require.NoError(t, err)
	t.Cleanup(absent.Release)
	dir, self := filepath.Join(t.TempDir(), "data"), "http://127.0.0.1:0"
	member := serveIn(t, dir, "--name=b", "--initial-cluster-state=existing", "--initial-advertise-peer-urls="+self,
		"--initial-cluster=a=http://"+absent.Addr+",b="+self)
	assert.Contains(t, member.stderr.await(t, "waiting for the cluster to join"), absent.Addr)
	member.interrupt()
	assert.Equal(t, clikit.ExitInterrupted, member.wait())
	assert.NoDirExists(t, dir)
}

func TestServeLogsAndListensWhereEtcdsFlagsSay(t *testing.T) {
	t.Parallel()
	reserve := func() string {
		port, err := ports.Reserve()
		require.NoError(t, err)
		t.Cleanup(port.Release)
		return "http://" + port.Addr
	}
	metrics, web, logFile := reserve(), reserve(), filepath.Join(t.TempDir(), "log")
	member := serveIn(t, t.TempDir(), "--listen-metrics-urls", metrics, "--listen-client-http-urls", web,
		"--log-format=json", "--log-outputs", logFile+",stdout")
	member.stdout.await(t, "listening for clients")

	status := func(method, url string) int {
		req, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(`{"key":"aw=="}`))
		require.NoError(t, err)
		req.Close = true
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		return resp.StatusCode
	}
	assert.Equal(t, http.StatusOK, status(http.MethodPost, web+"/v3/kv/put"))
	assert.Equal(t, http.StatusNotFound, status(http.MethodPost, metrics+"/v3/kv/put"))
	for _, path := range []string{"/metrics", "/health?serializable=true", "/livez"} {
		assert.Equal(t, http.StatusOK, status(http.MethodGet, metrics+path), path)
	}

	member.interrupt()
	require.Equal(t, clikit.ExitDone, member.wait())
	logged, err := os.ReadFile(logFile)
	require.NoError(t, err)
	assert.Equal(t, member.stdout.String(), string(logged))
	assert.Empty(t, member.stderr.String())
	for line := range strings.Lines(string(logged)) {
		assert.True(t, json.Valid([]byte(line)), line)
	}
}
