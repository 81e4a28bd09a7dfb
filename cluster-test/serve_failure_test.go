package clustertest

import (
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestServeExitsWhenItsDiskRefusesAWrite(t *testing.T) {
	t.Parallel()
	// A limit of a megabyte or two on the size of files stands in for a full disk.
	member := start(t, exec.Command("sh", "-c", `ulimit -f 2048 && exec "$@"`, "sh", binary(t), "serve",
		"--data-dir", t.TempDir(), "--log-store=bolt",
		"--listen-client-urls=http://127.0.0.1:0", "--listen-peer-urls=http://127.0.0.1:0"))
	set := muster(t, "set", "--endpoints", member.waitLine(`endpoints="?([\d.:]+)`)[1], "--timeout=0", "--file=-", "k")
	set.Stdin = strings.NewReader(strings.Repeat("v", 4<<20))
	start(t, set)

	ended := member.wait()
	require.Equal(t, 1, ended.status)
	require.Contains(t, ended.stderr, "the member cannot go on")
	require.Contains(t, ended.stderr, "file too large")
}

func TestServeKeepsABadRequestsTextOutOfItsLog(t *testing.T) {
	t.Parallel()
	member := startCluster(t, 1).Members[0]
	body := strings.NewReader(`{"ID": "a stranger's words"}`)
	req, err := http.NewRequestWithContext(testContext(t), http.MethodPost, "http://"+member.Endpoint+"/v3/lease/keepalive", body)
	require.NoError(t, err)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	require.NotContains(t, member.Log(), "stranger")
}
