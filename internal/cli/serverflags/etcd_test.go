package serverflags

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/frontend/etcd"
)

func TestServeActsOnEtcdsFlagsWithOneDashOrTwo(t *testing.T) {
	cfg, log, err := memberConfigAndLog("-name a -initial-cluster-token -t -max-txn-ops=9 --max-request-bytes 4096 " +
		"-experimental-watch-progress-notify-interval 5s --listen-metrics-urls= --auto-compaction-retention 2")
	require.NoError(t, err)
	assert.Empty(t, log)
	assert.Equal(t, "a", cfg.Server.Name)
	assert.Equal(t, "-t", cfg.Server.ClusterToken)
	assert.Equal(t, etcd.Config{MaxRequestBytes: 4096, MaxTxnOps: 9, ProgressInterval: 5 * time.Second}, cfg.Etcd)
	assert.Equal(t, 2*time.Hour, cfg.Server.HistoryAge)

	cfg, err = memberConfig("--auto-compaction-mode=revision --auto-compaction-retention=1000")
	require.NoError(t, err)
	assert.EqualValues(t, 1000, cfg.Server.HistoryRevisions)
	assert.Zero(t, cfg.Server.HistoryAge)
}

func TestEachForeignFlagIsNamedAndDocumented(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/migrating.md")
	require.NoError(t, err)
	for _, group := range foreignFlags {
		for _, name := range group.names() {
			assert.True(t, strings.Contains(string(manual), "`--"+name+"`"), "docs/migrating.md lacks --%s", name)
			_, log, err := memberConfigAndLog("--" + name + "=true")
			if !group.refused {
				require.NoError(t, err)
				assert.Contains(t, log, "ignoring --"+name+":")
				assert.Equal(t, 1, strings.Count(log, "\n"))
				continue
			}
			require.ErrorContains(t, err, "refusing --"+name+":")
		}
	}
	_, log, err := memberConfigAndLog("--cert-file= --auto-tls=false --force-new-cluster=0 --auth-token simple --proxy off --host-whitelist *")
	require.NoError(t, err)
	assert.Empty(t, log)
}

func TestServeJudgesVariablesAsItDoesFlags(t *testing.T) {
	t.Setenv("ETCD_VERSION", "3.5.0")
	t.Setenv("ETCD_DATADIR", "d")
	t.Setenv("ETCD_DISCOVERY_PASSWORD", "hush")
	t.Setenv("ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL", "5s")
	cfg, log, err := memberConfigAndLog("")
	require.NoError(t, err)
	assert.Equal(t, 5*time.Second, cfg.Etcd.ProgressInterval)
	assert.Contains(t, log, "ETCD_DATADIR: it names no flag")
	assert.NotContains(t, log, "hush")

	t.Setenv("ETCD_CLIENT_CERT_AUTH", "true")
	_, err = memberConfig("")
	require.ErrorContains(t, err, "would serve in the clear")
}

func configFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "etcd.conf")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestAConfigFileIsTheOnlySource(t *testing.T) {
	const inYAML = `# a member
name: 007
wal-dir:
initial-cluster: ""
listen-client-urls: &clients http://127.0.0.1:1,http://127.0.0.1:2
advertise-client-urls: *clients
watch-progress-notify-interval: 5000000000
log-outputs: [" stderr"]
snapshot-count: 1e+04
force-new-cluster: no
client-transport-security:
  cert-file:
  allowed-cn: []
  auto-tls: false
peer-transport-security:
`
	const inJSON = "{\n\t\"name\": \"007\",\n\t\"listen-client-urls\":\"http://127.0.0.1:1,http://127.0.0.1:2\",\n" +
		"\t\"watch-progress-notify-interval\": 5e9,\n\t\"peer-transport-security\": {\"auto-tls\": false}\n}"
	t.Setenv("ETCD_DATA_DIR", "elsewhere")
	for _, text := range []string{inYAML, inJSON, "\uFEFF" + strings.ReplaceAll(inYAML, "\n", "\r\n"), "\uFEFF" + inJSON} {
		cfg, log, err := memberConfigAndLog("--max-txn-ops 5 --config-file " + configFile(t, text))
		require.NoError(t, err, text)
		assert.Equal(t, "007.muster", cfg.Server.DataDir)
		assert.Equal(t, []string{"http://127.0.0.1:1", "http://127.0.0.1:2"}, cfg.Server.ClientURLs)
		assert.Equal(t, 5*time.Second, cfg.Etcd.ProgressInterval)
		assert.Equal(t, etcd.DefaultMaxTxnOps, cfg.Etcd.MaxTxnOps)
		assert.Contains(t, log, "ignoring --max-txn-ops, ETCD_DATA_DIR")
	}
}

func TestAConfigFileIsRefusedByKeyAndLine(t *testing.T) {
	for text, message := range map[string]string{
		"name: a\ndata_dir: d":                            `line 2: "data_dir" is not a setting`,
		"client-transport-security:\n  cert-fiel: c":      `line 2: "client-transport-security.cert-fiel" is not a setting`,
		"client-transport-security:\n  cert-file: c":      "--listen-client-urls has no https:// URL",
		"peer-transport-security:\n  allowed-cn: [a]":     "--listen-peer-urls has no https:// URL",
		"peer-transport-security: {auto-tls: yes}":        "--listen-peer-urls has no https:// URL",
		"peer-transport-security: true":                   "line 1: peer-transport-security must consist of",
		"discovery-config: {client: {endpoints: [a, b]}}": "refusing --discovery-endpoints",
		"name: a\nname: b":                                "already defined",
		"snapshot-count: many":                            "line 1: snapshot-count",
		"name: {a: b}":                                    "not a block",
		"ETCD_NAME=a\nETCD_DATA_DIR=d":                    "'key: value' pairs",
		"name: 'a":                                        "yaml:",
	} {
		t.Setenv("ETCD_CONFIG_FILE", configFile(t, text))
		_, err := memberConfig("")
		assert.ErrorContains(t, err, message, text)
	}
}
