// Package serverflags turns the settings of a member, and those that a proxy shares
// with it, into a configuration. They are etcd's: its flags, its ETCD_* variables and its file.
package serverflags

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/server"
	"github.com/muster/muster/server/member"
)

const (
	// DefaultEndpoint is where a member listens for clients, and where they look, unless told otherwise.
	DefaultEndpoint    = "127.0.0.1:2379"
	defaultPeerAddress = "127.0.0.1:2380"
	// minProgressInterval is etcd's floor too. A file gives nanoseconds, so a slip there is a tiny number.
	minProgressInterval = 100 * time.Millisecond
)

// Member is the flags of `muster serve`.
type Member struct {
	server                          server.Config
	listenClients, advertiseClients URLList
	listenPeers, advertisePeers     URLList
	initialCluster                  peerList
	listenHTTP, listenMetrics       optionalURLs
	initialState                    string
	compactionMode, retention       string
	maxRequestBytes                 byteSize
	portLimits                      *PortLimits
	etcd                            etcd.Config
	log                             *logFlags
	security                        *securityFlags
	pprof                           *PprofAddress
}

// AddMember adds them to cmd.
func AddMember(cmd *cobra.Command) *Member {
	flags := cmd.Flags()
	f := &Member{
		listenClients: URLList{DefaultEndpoint}, maxRequestBytes: etcd.DefaultMaxRequestBytes, log: addLogFlags(cmd),
	}
	f.pprof = AddPprof(cmd)
	cmdtree.Section(flags, "Flags for security", func(flags *pflag.FlagSet) { f.security = addSecurityFlags(flags) })
	completeTLSVersions(cmd)
	f.server.CodeStoreBytes = server.DefaultCodeStoreBytes
	f.addIdentity(flags, "for the log and snapshots", "with the same members")
	flags.Var(&f.listenClients, "listen-client-urls", "where to listen for clients")
	flags.Var(&f.advertiseClients, "advertise-client-urls",
		"where clients reach this member (default: where it listens)")
	flags.Var(&f.listenPeers, "listen-peer-urls",
		"where to listen for other members (default http://"+defaultPeerAddress+", or its own loopback URLs in "+
			"--initial-cluster)")
	flags.StringVar(&f.initialState, "initial-cluster-state", "new",
		"the cluster's `state`: new, or existing to join a running one after 'muster member add'")
	cmdtree.CompleteFlag(cmd, "initial-cluster-state", cmdtree.Words("new", "existing"))
	f.server.TokenTTL = server.DefaultTokenTTL
	flags.Var((*seconds)(&f.server.TokenTTL), "auth-token-ttl", "how many `seconds` a login lasts")
	flags.Var((*milliseconds)(&f.server.ElectionTimeout), "election-timeout",
		"how many `milliseconds` a leader may be silent before it is replaced (default: 200, and more on a slow "+
			"network)")
	flags.Var((*milliseconds)(&f.server.HeartbeatInterval), "heartbeat-interval",
		"the most `milliseconds` between a leader's heartbeats (default: 120, or a fifth of --election-timeout)")
	flags.Uint64Var(&f.server.SnapshotCount, "snapshot-count", server.DefaultSnapshotCount,
		"log `entries` between snapshots, at most")
	flags.DurationVar(&f.server.StateCheckInterval, "corrupt-check-time", server.DefaultStateCheckInterval,
		"how often the members compare their states, if those have changed")
	AddLogStore(cmd, &f.server.LogStore, `: as the data directory has it, and "wal" in a new one`)
	flags.Var((*byteSize)(&f.server.HistoryBytes), "history-bytes",
		"memory for past revisions, which watches resume from (default: a sixteenth of --memory-limit, up to 64 MiB)")
	flags.Var((*byteSize)(&f.server.CodeStoreBytes), "code-store-bytes", "disk space for the code of jobs")
	flags.Var(&f.listenHTTP, "listen-client-http-urls", "where else to listen for HTTP clients")
	flags.Var(&f.listenMetrics, "listen-metrics-urls",
		"where else to serve /metrics, /health, /livez and /readyz, and nothing more")
	flags.StringVar(&f.compactionMode, "auto-compaction-mode", "periodic",
		"the `mode` of --auto-compaction-retention: periodic for an age, revision for a count")
	cmdtree.CompleteFlag(cmd, "auto-compaction-mode", cmdtree.Words("periodic", "revision"))
	flags.StringVar(&f.retention, "auto-compaction-retention", "0",
		"the most `history` to keep: hours, a duration, or revisions; 0 leaves it to --history-bytes")
	flags.Var(&f.maxRequestBytes, "max-request-bytes", "the largest write that etcd's API takes")
	flags.IntVar(&f.etcd.MaxTxnOps, "max-txn-ops", etcd.DefaultMaxTxnOps,
		"the most operations in a transaction of etcd's API")
	flags.DurationVar(&f.etcd.ProgressInterval, "watch-progress-notify-interval", etcd.DefaultProgressInterval,
		"how often a quiet etcd watch that asks for progress gets it")
	flags.String(configFileFlag, "", "etcd's YAML or JSON `file`, which replaces all other flags and variables")
	cmdtree.Section(flags, "Flags for limits", func(flags *pflag.FlagSet) {
		addLimitFlags(flags, &f.server.Limits)
		f.portLimits = AddPortLimits(flags)
	})
	addForeignFlags(flags)
	return f
}

// addIdentity adds the flags that say which member of which cluster this is. Its arguments complete their help.
func (f *Member) addIdentity(flags *pflag.FlagSet, directory, others string) {
	flags.StringVar(&f.server.Name, "name", "default", "this member's `name` in --initial-cluster")
	flags.StringVar(&f.server.DataDir, "data-dir", "", "the `directory` "+directory+" (default NAME.muster)")
	flags.Var(&f.advertisePeers, "initial-advertise-peer-urls",
		"where other members reach this one (default: as in --initial-cluster)")
	flags.Var(&f.initialCluster, "initial-cluster",
		"every member, as comma-separated NAME=PEER_URL (default: this one alone)")
	flags.StringVar(&f.server.ClusterToken, "initial-cluster-token", "etcd-cluster",
		"a `word` that sets this cluster apart from others "+others)
}

// config fills in the defaults that depend on other flags, and refuses contradictions.
func (f *Member) config() (member.Config, error) {
	cfg := member.Config{
		Server: f.server, ListenClients: f.listenClients, ListenHTTP: f.listenHTTP.URLList,
		ListenMetrics: f.listenMetrics.URLList, Etcd: f.etcd, Port: f.portLimits.limits,
	}
	switch {
	case f.server.Name == "":
		return cfg, errors.New("--name is empty")
	case f.initialState != "new" && f.initialState != "existing":
		return cfg, fmt.Errorf(`--initial-cluster-state %q is unknown: choose "new" or "existing"`, f.initialState)
	case f.etcd.MaxTxnOps < 1:
		return cfg, fmt.Errorf("--max-txn-ops %d must be at least 1", f.etcd.MaxTxnOps)
	case f.server.ElectionTimeout > 0 &&
		f.server.ElectionTimeout < server.MinHeartbeatsPerTimeout*f.server.HeartbeatInterval:
		return cfg, fmt.Errorf("--election-timeout %d must be at least %d times --heartbeat-interval %d",
			f.server.ElectionTimeout.Milliseconds(), server.MinHeartbeatsPerTimeout,
			f.server.HeartbeatInterval.Milliseconds())
	case f.server.StateCheckInterval < 0:
		return cfg, fmt.Errorf("--corrupt-check-time %v is negative", f.server.StateCheckInterval)
	case f.etcd.ProgressInterval < 0:
		return cfg, fmt.Errorf("--watch-progress-notify-interval %v is negative", f.etcd.ProgressInterval)
	}
	cfg.Server.DataDir = cmp.Or(f.server.DataDir, defaultDataDir(f.server.Name))
	cfg.Server.Existing = f.initialState == "existing"
	cfg.Etcd.MaxRequestBytes = int(f.maxRequestBytes)
	if cfg.Etcd.ProgressInterval > 0 {
		cfg.Etcd.ProgressInterval = max(cfg.Etcd.ProgressInterval, minProgressInterval)
	}
	if err := f.setRetention(&cfg.Server); err != nil {
		return cfg, err
	}

	advertised := f.advertiseClients
	if advertised == nil && !slices.ContainsFunc(f.listenClients, hasFreePort) {
		advertised = f.listenClients.named()
	}
	cfg.Server.ClientURLs = member.URLs(advertised)

	own, err := f.ownPeerAddresses()
	if err != nil {
		return cfg, err
	}
	cfg.Server.InitialCluster = f.initialCluster.peers()
	if f.initialCluster == nil {
		cfg.Server.InitialCluster = []server.Peer{{Name: f.server.Name, URLs: member.URLs(own)}}
	}
	switch {
	case f.listenPeers != nil:
		cfg.ListenPeers = f.listenPeers
	case !slices.ContainsFunc(own, isRemote):
		cfg.ListenPeers = own
	case len(cfg.Server.InitialCluster) == 1:
		cfg.ListenPeers = []string{defaultPeerAddress}
		if isHTTPS(own[0]) {
			cfg.ListenPeers[0] = clientport.HTTPS + defaultPeerAddress
		}
	default:
		return cfg,
			fmt.Errorf("the other members will look for %q at %s, but it listens on loopback unless "+
				"--listen-peer-urls says otherwise", f.server.Name, own.String())
	}
	err = f.security.settle(&cfg)
	return cfg, err
}

// defaultDataDir is etcd's own default where etcd has left its data, for the
// server to refuse. Whoever swaps the binary must not get an empty store unawares.
func defaultDataDir(name string) string {
	_, noOwn := os.Stat(name + ".muster")
	if _, noEtcd := os.Stat(name + ".etcd/member/snap"); noOwn != nil && noEtcd == nil {
		return name + ".etcd"
	}
	return name + ".muster"
}

func (f *Member) setRetention(cfg *server.Config) error {
	retention := cmp.Or(f.retention, "0")
	count, err := strconv.ParseUint(retention, 10, 63)
	switch f.compactionMode {
	case "revision":
		if cfg.HistoryRevisions = int64(count); err != nil {
			return fmt.Errorf("--auto-compaction-retention %q is not a number of revisions, which "+
				"--auto-compaction-mode=revision needs", retention)
		}
	case "periodic", "":
		if err == nil {
			retention += "h"
		}
		if cfg.HistoryAge, err = time.ParseDuration(retention); err != nil || cfg.HistoryAge < 0 {
			return fmt.Errorf("--auto-compaction-retention %q is neither a number of hours nor a duration such as 30m",
				f.retention)
		}
	default:
		return fmt.Errorf(`--auto-compaction-mode %q is unknown: choose "periodic" or "revision"`, f.compactionMode)
	}
	return nil
}

// ownPeerAddresses returns where the other members reach this one.
func (f *Member) ownPeerAddresses() (URLList, error) {
	listed := f.initialCluster.addressesOf(f.server.Name)
	switch {
	case f.initialCluster != nil && listed == nil:
		return nil, fmt.Errorf("--name %q is not in --initial-cluster %s", f.server.Name, f.initialCluster.String())
	case listed != nil && f.advertisePeers != nil &&
		!slices.Equal(slices.Sorted(slices.Values(listed)), slices.Sorted(slices.Values(f.advertisePeers))):
		return nil, fmt.Errorf("--initial-cluster has %q at %s, but --initial-advertise-peer-urls says %s",
			f.server.Name, listed.String(), f.advertisePeers.String())
	case listed != nil:
		return listed, nil
	case f.advertisePeers != nil:
		return f.advertisePeers, nil
	case f.listenPeers != nil:
		return f.listenPeers.named(), nil
	default:
		return URLList{defaultPeerAddress}, nil
	}
}

// Settle gathers the settings from all their sources, opens the log, says there
// what has no effect, serves profiles and enforces the memory limit. closeLog ends those too.
func (f *Member) Settle(cmd *cobra.Command) (cfg member.Config, closeLog func(), err error) {
	var notes []string
	ctx := cmd.Context()
	if path := configFilePath(cmd.Flags()); path == "" {
		notes, err = setFromEtcdVariables(cmd.Flags())
	} else {
		if overridden := givenSettings(cmd.Flags()); len(overridden) > 0 {
			notes = append(notes, "the configuration file is the only source of settings, as in etcd; ignoring "+
				strings.Join(overridden, ", "))
		}
		fresh := &cobra.Command{}
		fresh.SetOut(cmd.OutOrStdout())
		fresh.SetErr(cmd.ErrOrStderr())
		cmd, f = fresh, AddMember(fresh)
		err = setFromConfigFile(cmd.Flags(), path)
	}
	if err != nil {
		return cfg, nil, err
	}
	ignored, err := judgeForeignFlags(cmd.Flags())
	if err != nil {
		return cfg, nil, err
	}
	if cfg, err = f.config(); err != nil {
		return cfg, nil, err
	}
	if cfg.Server.Logger, closeLog, err = f.log.open(cmd); err != nil {
		return cfg, nil, err
	}
	for _, note := range append(notes, ignored...) {
		cfg.Server.Logger.Warn(note)
	}
	stopProfiles, err := f.pprof.Serve(ctx, cfg.Server.Logger)
	if err != nil {
		closeLog()
		return cfg, nil, err
	}
	var stopEnforcing func()
	cfg.Port, stopEnforcing = f.portLimits.Enforce()
	cfg.Server.Limits.Memory = cfg.Port.Memory
	warnOfQuota(cfg.Server.Logger, cfg.Server.Limits)
	closeOnlyLog := closeLog
	return cfg, func() { stopEnforcing(); stopProfiles(); closeOnlyLog() }, nil
}
