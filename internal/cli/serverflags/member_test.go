package serverflags

import (
	"os"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/server"
	"github.com/muster/muster/server/member"
)

// memberConfig reads `muster serve` flags and starts nothing.
func memberConfig(line string) (member.Config, error) {
	cfg, _, err := memberConfigAndLog(line)
	return cfg, err
}

func memberConfigAndLog(line string) (member.Config, string, error) {
	cmd, log := &cobra.Command{}, &strings.Builder{}
	cmd.SetErr(log)
	flags := AddMember(cmd)
	if err := cmd.ParseFlags(AllowSingleDash(strings.Fields("serve " + line))[1:]); err != nil {
		return member.Config{}, "", err
	}
	cfg, closeLog, err := flags.Settle(cmd)
	if err == nil {
		closeLog()
	}
	return cfg, log.String(), err
}

func TestServeDefaultsToALoneMemberOnLoopback(t *testing.T) {
	cfg, err := memberConfig("")
	require.NoError(t, err)
	assert.Equal(t, []string{"127.0.0.1:2379"}, cfg.ListenClients)
	assert.Equal(t, []string{"127.0.0.1:2380"}, cfg.ListenPeers)
	assert.Equal(t, []server.Peer{{Name: "default", URLs: []string{"http://127.0.0.1:2380"}}}, cfg.Server.InitialCluster)
	assert.Equal(t, "default.muster", cfg.Server.DataDir)
}

func TestServeTakesEtcdVariablesUnlessAFlagIsGiven(t *testing.T) {
	t.Setenv("ETCD_NAME", "ignored")
	t.Setenv("ETCD_INITIAL_CLUSTER", "a=http://[::1]:1,b=http://[::1]:2/,a=http://localhost:3\r")
	t.Setenv("ETCD_LISTEN_CLIENT_URLS", "http://0.0.0.0:4")
	t.Setenv("ETCD_HISTORY_BYTES", "2MiB")
	cfg, err := memberConfig("--name a")
	require.NoError(t, err)
	assert.Equal(t, []server.Peer{
		{Name: "a", URLs: []string{"http://[::1]:1", "http://localhost:3"}}, {Name: "b", URLs: []string{"http://[::1]:2"}},
	}, cfg.Server.InitialCluster)
	assert.Equal(t, []string{"[::1]:1", "localhost:3"}, cfg.ListenPeers)
	assert.EqualValues(t, 2<<20, cfg.Server.HistoryBytes)
	hostname, err := os.Hostname()
	require.NoError(t, err)
	assert.Equal(t, []string{"http://" + hostname + ":4"}, cfg.Server.ClientURLs)

	t.Setenv("ETCD_SNAPSHOT_COUNT", "many")
	_, err = memberConfig("--name a")
	require.ErrorContains(t, err, "ETCD_SNAPSHOT_COUNT")
}

func TestServeRefusesBadFlagsByName(t *testing.T) {
	for line, message := range map[string]string{
		"--listen-client-urls https://a:1":                     "needs --cert-file and --key-file",
		"--initial-cluster default=https://a:1":                "needs --peer-cert-file",
		"--listen-peer-urls a:1":                               "not of the form http://HOST:PORT",
		"--listen-peer-urls http://a:1/raft":                   "not of the form http://HOST:PORT",
		"--advertise-client-urls http://a":                     "needs a port",
		"--initial-cluster=":                                   "at least one member",
		"--initial-cluster http://a:1":                         "NAME=http://HOST:PORT",
		"--initial-cluster a=http://a:1":                       `--name "default" is not in`,
		"--initial-cluster a=http://a:1,b=http://a:1":          `both "a" and "b"`,
		"--name a --initial-cluster a=http://a:1,b=http://b:1": "--listen-peer-urls",
		"--initial-cluster-state old":                          `"old" is unknown`,
		"--log-store paper":                                    `"paper" is unknown`,
		"--history-bytes lots":                                 "positive size",
		"--auto-compaction-retention soon":                     `"soon" is neither`,
		"--auto-compaction-retention -5m":                      `"-5m" is neither`,
		"--auto-compaction-mode daily":                         `"daily" is unknown`,
		"--max-txn-ops 0":                                      "at least 1",
		"--log-format xml":                                     `"xml" is unknown`,
		"--log-outputs /no/such/dir/log":                       "/no/such/dir/log",
		"-label a":                                             "unknown flag: --label",

		"--auto-compaction-mode revision --auto-compaction-retention 1h":                "not a number of revisions",
		"--initial-cluster default=http://a:1 --initial-advertise-peer-urls http://a:2": "says http://a:2",
	} {
		_, err := memberConfig(line)
		assert.ErrorContains(t, err, message, line)
	}
}
