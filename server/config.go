package server

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/internal/util/lists"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/disk"
	"github.com/muster/muster/transport"
)

// The defaults of a Config.
const (
	DefaultHistoryBytes       = 64 << 20
	DefaultSnapshotCount      = 100_000
	DefaultCodeStoreBytes     = 8 << 30
	DefaultTokenTTL           = 24 * time.Hour
	DefaultStateCheckInterval = 5 * time.Minute
)

// MinHeartbeatsPerTimeout is etcd's rule for its two timing flags.
const MinHeartbeatsPerTimeout = 5

// Config describes one member.
type Config struct {
	Name    string
	DataDir string

	// InitialCluster lists every member, this one included. With ClusterToken it fixes the cluster's identity, so all
	// members must be given the same. Once the data directory exists, the directory decides.
	InitialCluster []Peer
	ClusterToken   string
	// Existing says that the cluster has run before. With a new data directory the
	// member joins it, having been added, through the others in InitialCluster.
	Existing bool
	// NeverRan says that the cluster cannot have run before, as when a test has
	// just drawn its ports. A lone founder then does not listen for former peers.
	NeverRan bool
	// ElectionTimeout, if set, is how long a leader may be silent before it is replaced, and
	// HeartbeatInterval how often it speaks at least. Otherwise both follow what the members observe.
	ElectionTimeout, HeartbeatInterval time.Duration
	// ClientURLs are where clients are told to find this member.
	ClientURLs []string
	// PeerListeners pass to the server, even if Start fails. A lone member needs none.
	PeerListeners []net.Listener
	// Dial makes every connection to another member. Nil means the real network.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// PeerGuard is how members authenticate each other.
	PeerGuard transport.Guard
	// GuardsJobs makes the whole cluster refuse jobs and agents while access control is off.
	GuardsJobs bool
	// CanEnableAuth, if set, may object to access control being turned on.
	CanEnableAuth func() error

	// LogStore is "wal" or "bolt". Empty means what the directory has, or "wal".
	LogStore string
	// DiskFaults is passed to the data directory. It is nil except under test.
	DiskFaults *disk.Faults
	// HistoryBytes bounds the past revisions that are kept. The leader's value counts.
	HistoryBytes int64
	// HistoryAge and HistoryRevisions, if positive, bound them further: by how
	// long ago they were replaced, and by number. The leader's values count.
	HistoryAge       time.Duration
	HistoryRevisions int64
	// SnapshotCount is the most log entries between two snapshots.
	SnapshotCount uint64
	// CodeStoreBytes bounds the jobs' code that this member keeps.
	CodeStoreBytes int64
	Limits         Limits
	// TokenTTL is how long a login at this member lasts. Zero means DefaultTokenTTL.
	TokenTTL time.Duration
	// CertificateName, if set, gives the name in the verified certificate of a call's sender, or "".
	CertificateName func(context.Context) string
	// ReplyBacklog, if set, returns nil if a large reply to a call could be sent now, and else a way to wait for that.
	ReplyBacklog func(context.Context) (await func())
	// StateCheckInterval is how often the members compare their states. The leader's value counts.
	StateCheckInterval time.Duration

	Logger  hclog.Logger
	Metrics prometheus.Registerer
}

// Peer is a member as the others reach it.
type Peer struct {
	Name string
	// URLs have the form http://host:port.
	URLs []string
}

func (c Config) withDefaults() Config {
	c.HistoryBytes = cmp.Or(c.HistoryBytes, min(DefaultHistoryBytes, c.Limits.Memory.Bytes()/16))
	c.SnapshotCount = cmp.Or(c.SnapshotCount, DefaultSnapshotCount)
	c.StateCheckInterval = cmp.Or(c.StateCheckInterval, DefaultStateCheckInterval)
	c.ElectionTimeout = cmp.Or(c.ElectionTimeout, MinHeartbeatsPerTimeout*c.HeartbeatInterval)
	c.HeartbeatInterval = cmp.Or(c.HeartbeatInterval, c.ElectionTimeout/MinHeartbeatsPerTimeout)
	c.CodeStoreBytes = cmp.Or(c.CodeStoreBytes, DefaultCodeStoreBytes)
	c.TokenTTL = cmp.Or(c.TokenTTL, DefaultTokenTTL)
	c.Limits = c.Limits.withDefaults()
	c.Logger = cmp.Or(c.Logger, hclog.NewNullLogger())
	c.Metrics = cmp.Or[prometheus.Registerer](c.Metrics, prometheus.NewRegistry())
	return c
}

func (c Config) consensus(leaving <-chan struct{}) consensus.Config {
	return consensus.Config{
		Network:         transport.Config{Listeners: c.PeerListeners, Guard: c.PeerGuard, Dial: c.Dial},
		ElectionTimeout: c.ElectionTimeout, HeartbeatInterval: c.HeartbeatInterval, SnapshotCount: c.SnapshotCount,
		NeverRan: c.NeverRan, Leaving: leaving, Logger: c.Logger, Metrics: c.Metrics,
	}
}

// identity derives the ids, so that members agree on them without talking.
func (c Config) identity() (disk.Identity, error) {
	var identity disk.Identity
	if c.HistoryBytes < 0 {
		return identity, errors.New("the history limit cannot be negative")
	}
	owners := map[string]string{}
	claim := func(what, name string) error {
		if owner, taken := owners[what]; taken {
			return fmt.Errorf("the initial cluster gives %s to both %q and %q", what, owner, name)
		}
		owners[what] = name
		return nil
	}
	var ids []string
	for _, peer := range c.InitialCluster {
		urls := slices.Sorted(slices.Values(peer.URLs))
		id := digest(c.ClusterToken, lists.Map(urls, withoutTLS))
		parsed, err := consensus.ParseMember(id, peer.Name, urls)
		err = cmp.Or(err, claim("the name "+peer.Name, peer.Name))
		for _, addr := range parsed.Addrs {
			err = cmp.Or(err, claim("the address "+addr, peer.Name))
		}
		if err != nil {
			return identity, err
		}
		if peer.Name == c.Name {
			identity.MemberID = id
		}
		identity.Members = append(identity.Members, disk.Member{ID: id, Name: peer.Name, PeerURLs: urls})
		ids = append(ids, fmt.Sprint(id))
	}
	if identity.MemberID == 0 {
		return identity, fmt.Errorf("the initial cluster has no member named %q; "+
			"--name must be one of the names in --initial-cluster", c.Name)
	}
	// Members must begin with the same log, whatever order they were listed in.
	slices.SortFunc(identity.Members, func(a, b disk.Member) int { return cmp.Compare(a.Name, b.Name) })
	identity.ClusterID = digest(c.ClusterToken, slices.Sorted(slices.Values(ids)))
	return identity, nil
}

// withoutTLS lets a member keep its id when TLS is turned on.
func withoutTLS(peerURL string) string { return strings.Replace(peerURL, "https://", "http://", 1) }

func digest(token string, parts []string) uint64 {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q%q", token, parts))
	return max(binary.BigEndian.Uint64(sum[:]), 1)
}
