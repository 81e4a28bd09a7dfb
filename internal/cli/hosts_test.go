package cli

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/util/ports"
)

func reserveAddress(t *testing.T) string {
	port, err := ports.Reserve()
	require.NoError(t, err)
	t.Cleanup(port.Release)
	return port.Addr
}

// askAs sends what a page of host would, once host resolves to the target's address.
func askAs(t *testing.T, host, target string) (status int, body string) {
	t.Helper()
	method := http.MethodGet
	if strings.Contains(target, "/v3/") {
		method = http.MethodPost
	}
	req, err := http.NewRequestWithContext(t.Context(), method, "http://"+target, strings.NewReader(`{"key":"aw=="}`))
	require.NoError(t, err)
	req.Host, req.Close = host, true
	req.Header.Set("Origin", "http://"+host)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp.StatusCode, string(text)
}

func TestAReboundPageIsRefusedWhereverNoCredentialIsNeeded(t *testing.T) {
	t.Parallel()
	const whitelist, page = "--host-whitelist=listed.test,Other.Test:80", "page.test:2379"
	web, metrics, profiles := reserveAddress(t), reserveAddress(t), reserveAddress(t)
	serving := serveIn(t, t.TempDir(), whitelist, "--advertise-client-urls=http://advertised.test:1",
		"--listen-client-http-urls=http://"+web, "--listen-metrics-urls=http://"+metrics, "--listen-pprof="+profiles)
	member := announcedEndpoints(t, &serving.stderr, "endpoints=")[0]
	root := membertest.Connect(t, client.Config{Endpoints: []string{member}, User: "root", Password: "secret"})
	require.NoError(t, root.AddUser(t.Context(), "root", "secret"))
	require.NoError(t, root.GrantRole(t.Context(), "root", "root"))

	proxy, lender, proxyMetrics := reserveAddress(t), reserveAddress(t), reserveAddress(t)
	invoke(t, "", "proxy", "--endpoints="+member, whitelist, "--listen="+proxy,
		"--listen-metrics="+proxyMetrics).stderr.await(t, "serving metrics")
	invoke(t, "", "proxy", "--endpoints="+member, whitelist, "--listen="+lender, "--lend-identity",
		"--prefix=a").stderr.await(t, "serving gRPC")

	guarded := []string{
		member + "/v3/kv/put", member + "/v3/maintenance/snapshot", member + "/ui/api/keys", web + "/v3/kv/range",
		proxy + "/v3/kv/put",
	}
	scraped := []string{member + "/metrics", metrics + "/metrics", proxyMetrics + "/metrics", lender + "/metrics"}
	open := []string{profiles + "/debug/pprof/", lender + "/v3/kv/put"}
	refused := func(host, target string) {
		status, body := askAs(t, host, target)
		assert.Equal(t, http.StatusMisdirectedRequest, status, "%s at %s", host, target)
		assert.Contains(t, body, "--host-whitelist")
	}
	for _, target := range slices.Concat(guarded, scraped, open) {
		for _, host := range []string{
			page, "page.test.", "127.0.0.1.page.test", "listed.test.page.test", "www.listed.test",
		} {
			refused(host, target)
		}
		for _, host := range []string{
			"127.0.0.1:1", "10.0.0.1", "[::1]:1", "[::ffff:10.0.0.1]", "localhost:1", "muster", "LISTED.test.:1",
			"other.test",
		} {
			status, body := askAs(t, host, target)
			assert.Equal(t, http.StatusOK, status, "%s at %s: %.200s", host, target, body)
		}
	}
	for _, target := range []string{member + "/v3/kv/put", metrics + "/metrics", profiles + "/debug/pprof/"} {
		status, _ := askAs(t, "advertised.test:2379", target)
		assert.Equal(t, http.StatusOK, status, target)
	}

	require.NoError(t, root.EnableAuth(t.Context()))
	for _, target := range scraped { // a proxy learns of it within a second
		require.Eventually(t, func() bool {
			status, _ := askAs(t, page, target)
			return status == http.StatusOK
		}, membertest.Timeout, 20*time.Millisecond, target)
	}
	for _, target := range guarded {
		status, body := askAs(t, page, target)
		assert.NotEqual(t, http.StatusMisdirectedRequest, status, target)
		assert.Regexp(t, "user name is empty|names no user", body, target)
	}
	for _, target := range open {
		refused(page, target)
	}
}

func TestAHostWhitelistTakesAStarButNoPattern(t *testing.T) {
	t.Parallel()
	serveIn(t, t.TempDir(), "--host-whitelist=*.test").fails(t, clikit.ExitBadInput, "list each name in full")
	serving := serveIn(t, t.TempDir(), "--host-whitelist=*")
	status, _ := askAs(t, "page.test", announcedEndpoints(t, &serving.stderr, "endpoints=")[0]+"/v3/kv/put")
	assert.Equal(t, http.StatusOK, status)
}
