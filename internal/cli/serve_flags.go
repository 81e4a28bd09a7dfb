package cli

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/clientport"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/member"
	"github.com/muster/muster/internal/server"
)

const (
	defaultPeerAddress = "127.0.0.1:2380"
	// minProgressInterval is etcd's floor too. A file gives nanoseconds, so a slip there is a tiny number.
	minProgressInterval = 100 * time.Millisecond
)

// memberFlags are the flags of `muster serve`.
type memberFlags struct {
	server                          server.Config
	listenClients, advertiseClients urlList
	listenPeers, advertisePeers     urlList
	initialCluster                  peerList
	listenHTTP, listenMetrics       optionalURLs
	initialState                    string
	compactionMode, retention       string
	maxRequestBytes                 byteSize
	portLimits                      clientport.Limits
	etcd                            etcd.Config
	log                             *logFlags
	security                        *securityFlags
	pprof                           *pprofAddress
}

func addMemberFlags(cmd *cobra.Command) *memberFlags {
	flags := cmd.Flags()
	f := &memberFlags{listenClients: urlList{defaultEndpoint}, maxRequestBytes: etcd.DefaultMaxRequestBytes, log: addLogFlags(cmd)}
	f.pprof, f.security = addPprofFlag(cmd), addSecurityFlags(flags)
	f.server.HistoryBytes = server.DefaultHistoryBytes
	f.server.CodeStoreBytes = server.DefaultCodeStoreBytes
	flags.StringVar(&f.server.Name, "name", "default", "this member's name in --initial-cluster")
	flags.StringVar(&f.server.DataDir, "data-dir", "", "`directory` for the log and snapshots (default NAME.muster)")
	flags.Var(&f.listenClients, "listen-client-urls", "where to listen for clients")
	flags.Var(&f.advertiseClients, "advertise-client-urls", "where clients reach this member (default: where it listens)")
	flags.Var(&f.listenPeers, "listen-peer-urls", "where to listen for other members (default http://"+defaultPeerAddress+", or its own loopback URLs in --initial-cluster)")
	flags.Var(&f.advertisePeers, "initial-advertise-peer-urls", "where other members reach this one (default: as in --initial-cluster)")
	flags.Var(&f.initialCluster, "initial-cluster", "every member, as comma-separated NAME=PEER_URL (default: this one alone)")
	flags.StringVar(&f.server.ClusterToken, "initial-cluster-token", "etcd-cluster", "sets this cluster apart from others with the same members")
	flags.StringVar(&f.initialState, "initial-cluster-state", "new", `"new", or "existing" to join a running cluster after 'muster member add'`)
	f.server.TokenTTL = server.DefaultTokenTTL
	flags.Var((*seconds)(&f.server.TokenTTL), "auth-token-ttl", "how many `seconds` a login lasts")
	flags.Uint64Var(&f.server.SnapshotCount, "snapshot-count", server.DefaultSnapshotCount, "log `entries` between snapshots, at most")
	flags.DurationVar(&f.server.StateCheckInterval, "corrupt-check-time", server.DefaultStateCheckInterval, "how often the members compare their states, if those have changed")
	flags.StringVar(&f.server.LogStore, "log-store", "", `how the log is kept: "wal" or "bolt" (default: as the data directory has it, and "wal" in a new one)`)
	flags.Var((*byteSize)(&f.server.HistoryBytes), "history-bytes", "memory for past revisions, which watches resume from")
	flags.Var((*byteSize)(&f.server.CodeStoreBytes), "code-store-bytes", "disk space for the code of jobs")
	flags.Var(&f.listenHTTP, "listen-client-http-urls", "where else to listen for HTTP clients")
	flags.Var(&f.listenMetrics, "listen-metrics-urls", "where else to serve /metrics, /health, /livez and /readyz, and nothing more")
	flags.StringVar(&f.compactionMode, "auto-compaction-mode", "periodic", `what --auto-compaction-retention is: "periodic" for an age, "revision" for a count`)
	flags.StringVar(&f.retention, "auto-compaction-retention", "0", "the most history to keep: hours, a duration, or revisions; 0 leaves it to --history-bytes")
	flags.Var(&f.maxRequestBytes, "max-request-bytes", "the largest write that etcd's API takes")
	flags.IntVar(&f.etcd.MaxTxnOps, "max-txn-ops", etcd.DefaultMaxTxnOps, "the most operations in a transaction of etcd's API")
	flags.DurationVar(&f.etcd.ProgressInterval, "watch-progress-notify-interval", etcd.DefaultProgressInterval, "how often a quiet etcd watch that asks for progress gets it")
	flags.String(configFileFlag, "", "etcd's YAML or JSON `file`, which replaces all other flags and variables")
	addLimitFlags(flags, &f.server.Limits)
	addPortLimitFlags(flags, &f.portLimits, &f.server.Limits.PendingBytes)
	addForeignFlags(flags)
	return f
}

// config fills in the defaults that depend on other flags, and refuses contradictions.
func (f *memberFlags) config() (member.Config, error) {
	cfg := member.Config{Server: f.server, ListenClients: f.listenClients, ListenHTTP: f.listenHTTP.urlList, ListenMetrics: f.listenMetrics.urlList, Etcd: f.etcd, Port: f.portLimits}
	switch {
	case f.server.Name == "":
		return cfg, errors.New("--name is empty")
	case f.initialState != "new" && f.initialState != "existing":
		return cfg, fmt.Errorf(`--initial-cluster-state %q is unknown: choose "new" or "existing"`, f.initialState)
	case f.etcd.MaxTxnOps < 1:
		return cfg, fmt.Errorf("--max-txn-ops %d must be at least 1", f.etcd.MaxTxnOps)
	case f.server.StateCheckInterval < 0:
		return cfg, fmt.Errorf("--corrupt-check-time %v is negative", f.server.StateCheckInterval)
	case f.etcd.ProgressInterval < 0:
		return cfg, fmt.Errorf("--watch-progress-notify-interval %v is negative", f.etcd.ProgressInterval)
	case !slices.Contains([]string{"", "wal", "bolt"}, f.server.LogStore):
		return cfg, fmt.Errorf(`--log-store %q is unknown: choose "wal" or "bolt"`, f.server.LogStore)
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
		return cfg, fmt.Errorf("the other members will look for %q at %s, but it listens on loopback unless --listen-peer-urls says otherwise", f.server.Name, own.String())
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

func (f *memberFlags) setRetention(cfg *server.Config) error {
	retention := cmp.Or(f.retention, "0")
	count, err := strconv.ParseUint(retention, 10, 63)
	switch f.compactionMode {
	case "revision":
		if cfg.HistoryRevisions = int64(count); err != nil {
			return fmt.Errorf("--auto-compaction-retention %q is no number of revisions, which --auto-compaction-mode=revision needs", retention)
		}
	case "periodic", "":
		if err == nil {
			retention += "h"
		}
		if cfg.HistoryAge, err = time.ParseDuration(retention); err != nil || cfg.HistoryAge < 0 {
			return fmt.Errorf("--auto-compaction-retention %q is neither a number of hours nor a duration such as 30m", f.retention)
		}
	default:
		return fmt.Errorf(`--auto-compaction-mode %q is unknown: choose "periodic" or "revision"`, f.compactionMode)
	}
	return nil
}

// ownPeerAddresses returns where the other members reach this one.
func (f *memberFlags) ownPeerAddresses() (urlList, error) {
	listed := f.initialCluster.addressesOf(f.server.Name)
	switch {
	case f.initialCluster != nil && listed == nil:
		return nil, fmt.Errorf("--name %q is not in --initial-cluster %s", f.server.Name, f.initialCluster.String())
	case listed != nil && f.advertisePeers != nil && !slices.Equal(slices.Sorted(slices.Values(listed)), slices.Sorted(slices.Values(f.advertisePeers))):
		return nil, fmt.Errorf("--initial-cluster has %q at %s, but --initial-advertise-peer-urls says %s", f.server.Name, listed.String(), f.advertisePeers.String())
	case listed != nil:
		return listed, nil
	case f.advertisePeers != nil:
		return f.advertisePeers, nil
	case f.listenPeers != nil:
		return f.listenPeers.named(), nil
	default:
		return urlList{defaultPeerAddress}, nil
	}
}

// urlList is a flag of comma-separated URLs, kept as host:port, with https:// before those that have TLS.
type urlList []string

func (l *urlList) Type() string   { return "urls" }
func (l *urlList) String() string { return strings.Join(member.URLs(*l), ",") }

func (l *urlList) Set(list string) error {
	*l = nil
	for _, raw := range splitList(list) {
		address, err := addressOf(raw)
		if err != nil {
			return err
		}
		*l = append(*l, address)
	}
	if *l == nil {
		return errors.New("give at least one URL")
	}
	return nil
}

// optionalURLs is a urlList that may be empty.
type optionalURLs struct{ urlList }

func (l *optionalURLs) Set(list string) error {
	if l.urlList = nil; len(splitList(list)) == 0 {
		return nil
	}
	return l.urlList.Set(list)
}

// named puts this machine's name in place of "every interface", which nobody can dial.
func (l *urlList) named() urlList {
	named := slices.Clone(*l)
	hostname, _ := os.Hostname()
	for i, address := range named {
		bare := strings.TrimPrefix(address, clientport.HTTPS)
		if host, port, _ := net.SplitHostPort(bare); host == "" || net.ParseIP(host).IsUnspecified() {
			named[i] = strings.TrimSuffix(address, bare) + net.JoinHostPort(cmp.Or(hostname, "localhost"), port)
		}
	}
	return named
}

func addressOf(raw string) (string, error) {
	parsed, err := url.Parse(raw)
	if err != nil || (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.User != nil || strings.TrimSuffix(parsed.RequestURI(), "/") != "" {
		return "", fmt.Errorf("%q is not of the form http://HOST:PORT or https://HOST:PORT", raw)
	}
	if _, err := strconv.ParseUint(parsed.Port(), 10, 16); err != nil {
		return "", fmt.Errorf("%q needs a port from 0 to 65535", raw)
	}
	return strings.TrimPrefix(parsed.Scheme+"://"+parsed.Host, "http://"), nil
}

func hasFreePort(address string) bool { return strings.HasSuffix(address, ":0") }

func isRemote(address string) bool {
	host, _, _ := net.SplitHostPort(strings.TrimPrefix(address, clientport.HTTPS))
	return host != "localhost" && !net.ParseIP(host).IsLoopback()
}

// peerList is a flag of comma-separated NAME=URL. A name with several URLs is repeated.
type peerList []namedAddress

type namedAddress struct{ name, address string }

func (l *peerList) Type() string { return "members" }

func (l *peerList) String() string {
	entries := make([]string, len(*l))
	for i, entry := range *l {
		entries[i] = entry.name + "=" + member.URLs([]string{entry.address})[0]
	}
	return strings.Join(entries, ",")
}

func (l *peerList) Set(list string) error {
	*l = nil
	for _, entry := range splitList(list) {
		name, raw, found := strings.Cut(entry, "=")
		if !found || name == "" {
			return fmt.Errorf("%q is not of the form NAME=http://HOST:PORT", entry)
		}
		address, err := addressOf(raw)
		if err != nil {
			return err
		}
		if i := slices.IndexFunc(*l, func(other namedAddress) bool { return other.address == address }); i >= 0 {
			return fmt.Errorf("%s is given to both %q and %q", raw, (*l)[i].name, name)
		}
		*l = append(*l, namedAddress{name, address})
	}
	if *l == nil {
		// Perhaps an unset variable: starting alone would make three clusters of one.
		return errors.New("give at least one member")
	}
	return nil
}

func (l *peerList) addressesOf(name string) (addresses urlList) {
	for _, entry := range *l {
		if entry.name == name {
			addresses = append(addresses, entry.address)
		}
	}
	return addresses
}

func (l *peerList) peers() (peers []server.Peer) {
	for _, entry := range *l {
		if !slices.ContainsFunc(peers, func(peer server.Peer) bool { return peer.Name == entry.name }) {
			peers = append(peers, server.Peer{Name: entry.name, URLs: member.URLs(l.addressesOf(entry.name))})
		}
	}
	return peers
}

// byteSize is a flag such as 1048576 or 64MiB.
type byteSize int64

func (s *byteSize) Type() string   { return "size" }
func (s *byteSize) String() string { return humanize.IBytes(uint64(*s)) }

func (s *byteSize) Set(text string) error {
	size, err := humanize.ParseBytes(text)
	if err != nil || size == 0 || size > math.MaxInt64 {
		return errors.New("give a positive size, such as 1048576 or 64MiB")
	}
	*s = byteSize(size)
	return nil
}
