package clustertest

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

func readRepoFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(moduleRoot, path))
	require.NoError(t, err)
	return string(text)
}

func fetchPage(t *testing.T, url string) (code int, page string) {
	t.Helper()
	req, err := http.NewRequestWithContext(testContext(t), http.MethodGet, url, nil)
	require.NoError(t, err)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp.StatusCode, string(text)
}

func scrape(t *testing.T, addr string) string {
	t.Helper()
	code, page := fetchPage(t, "http://"+addr+"/metrics")
	require.Equal(t, http.StatusOK, code, page)
	return page
}

func TestEachAlertFiresOnItsFaultAndNotBefore(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	promtool, dir := needs.Program(t, "promtool"), filepath.Join(moduleRoot, "examples/prometheus")
	start(t, exec.Command(promtool, "test", "rules", filepath.Join(dir, "alerts_test.yml"))).succeed()
	assert.ElementsMatch(t, allMatches(`alert: (\w+)`, readRepoFile(t, "examples/prometheus/alerts.yml")),
		allMatches(`alertname="(\w+)"`, readRepoFile(t, "examples/prometheus/alerts_test.yml")))
}

func TestAlertsAndTheManualNameTheMetricsThatAreExported(t *testing.T) {
	t.Parallel()
	c, metrics, profiles := startCluster(t, 3), freeAddr(t), freeAddr(t)
	start(t, c.muster("proxy", "--namespace=job", "--torch=127.0.0.1:0", "--listen=https://127.0.0.1:0", "--auto-tls",
		"--listen-metrics="+metrics, "--listen-pprof="+profiles)).waitLine("serving TCPStore")
	start(t, c.muster("set", "k", "v")).succeed()
	start(t, c.muster("get", "k")).succeed()
	leader := c.leader()
	member := scrape(t, c.Endpoints()[slices.Index(c.Members, leader)])
	live := member + scrape(t, metrics)
	assert.Regexp(t, `(?m)^etcd_disk_wal_fsync_duration_seconds_count [1-9]`, member)
	assert.Len(t, regexp.MustCompile(`(?m)^muster_peer_reachable.* 1$`).FindAllString(member, -1), 2)

	rules := readRepoFile(t, "examples/prometheus/alerts.yml")
	selectors := regexp.MustCompile(`(\w+)\{job=~?"[^"]*"(?:, (\w+)=~?"([^"]*)")?\}`).FindAllStringSubmatch(rules, -1)
	require.Len(t, selectors, strings.Count(rules, "{job="), "a selector has a form that this test cannot read")
	for _, selector := range selectors {
		name, label := selector[1], selector[2]
		for value := range strings.SplitSeq(selector[3], "|") {
			pattern := `(?m)^` + name + `[ {]`
			if label != "" {
				pattern += `.*\b` + label + `="` + value + `"`
			}
			assert.True(t, name == "up" || regexp.MustCompile(pattern).MatchString(live), "nothing exports %s", selector[0])
		}
	}

	exported := allMatches(`(?m)^# TYPE ((?:muster|etcd)_\w+)`, live)
	documented := allMatches("`((?:muster|etcd)_\\w+)[`{]", readRepoFile(t, "docs/monitoring.md"))
	for _, name := range exported {
		assert.True(t, slices.Contains(documented, name), "docs/monitoring.md lacks %s", name)
	}
	for _, name := range documented {
		assert.True(t, slices.Contains(exported, name), "docs/monitoring.md has %s, which nothing exports", name)
	}

	_, page := fetchPage(t, "http://"+profiles+"/debug/pprof/goroutine?debug=1")
	assert.Contains(t, page, "goroutine profile")
	code, _ := fetchPage(t, "http://"+c.Endpoints()[0]+"/debug/pprof/")
	assert.Equal(t, http.StatusNotFound, code)
}
