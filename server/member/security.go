package member

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/transport"
)

const (
	catchUpTimeout   = 3 * time.Second
	exposureInterval = 250 * time.Millisecond
)

// Security says how a member's ports know their callers.
type Security struct {
	// ClientTLS serves the client addresses that begin with https://, and
	// ClientListeners. PeerTLS serves, and calls, all peers. Either may be nil.
	ClientTLS, PeerTLS *certs.ServerOptions
	// IgnoreCertificateNames lets a client's certificate open the port, but not stand for a user.
	IgnoreCertificateNames bool
	// PeerAnyHost is transport.Guard's AnyHost.
	PeerAnyHost bool
	// PeerSecretFile holds the cluster's secrets, one on each line.
	PeerSecretFile string
	// AllowOpenPeerPort lets access control be on although unauthenticated callers could pose as members.
	AllowOpenPeerPort bool
	// AllowOpenJobs lets the cluster take jobs and agents although unauthenticated callers could submit them.
	AllowOpenJobs bool
	// OwnerOnly refuses every connection of this machine's other users, but root's.
	OwnerOnly bool
	// HostWhitelist adds to the names by which plain HTTP may reach the member.
	HostWhitelist []string
}

// load reads the files for the first time.
func (s Security) load(
	logger hclog.Logger, metrics prometheus.Registerer,
) (clients *certs.Server, guard transport.Guard, err error) {
	if s.ClientTLS != nil {
		if clients, err = certs.NewServer(*s.ClientTLS, logger.Named("client-port")); err != nil {
			return nil, guard, fmt.Errorf("TLS for clients: %w", err)
		}
	}
	if s.PeerTLS != nil {
		if guard.TLS, err = certs.NewServer(*s.PeerTLS, logger.Named("peer-port")); err != nil {
			return nil, guard, fmt.Errorf("TLS for peers: %w", err)
		}
	}
	if guard.Secrets, err = certs.LoadSecrets(logger, s.PeerSecretFile); err != nil {
		return nil, guard, fmt.Errorf("cannot load the cluster's secret: %w", err)
	}
	guard.AnyHost = s.PeerAnyHost
	metering.RegisterExpiries(metrics, "client", clients.Expiries())
	metering.RegisterExpiries(metrics, "peer", guard.TLS.Expiries())
	return clients, guard, nil
}

// hostNames returns the names that the operator has given this member.
func (cfg *Config) hostNames() []string {
	names := slices.Concat(cfg.Security.HostWhitelist, cfg.Server.ClientURLs, cfg.ListenClients, cfg.ListenHTTP,
		cfg.ListenMetrics)
	for _, peer := range cfg.Server.InitialCluster {
		if peer.Name == cfg.Server.Name {
			names = append(names, peer.URLs...)
		}
	}
	return names
}

// hosts goes by the member's own state. It reads only to know that this is not behind.
func (m *Member) hosts(names []string) clientport.Hosts {
	catchUp := clientport.Remember(m.accessControlled)
	return clientport.Hosts{Names: names, AccessControlled: func() (_ bool, err error) {
		if !m.server.AuthEnabled() {
			_, err = catchUp()
		}
		return m.server.AuthEnabled(), err
	}}
}

// accessControlled asks the cluster before it says no, since this member may be
// behind, and the callers that it would then refuse do not try again.
func (m *Member) accessControlled(ctx context.Context) (bool, error) {
	if m.server.AuthEnabled() {
		return true, nil
	}
	ctx, cancel := context.WithTimeout(ctx, catchUpTimeout)
	defer cancel()
	return auth.Enabled(ctx, m.server)
}

// offLoopback returns the client and peer addresses that other hosts can reach.
func (cfg *Config) offLoopback() []string {
	return clientport.OffLoopback(slices.Concat(cfg.ClientListeners, cfg.httpListeners, cfg.Server.PeerListeners)...)
}

// openPeerPorts returns the addresses at which any host on the network could pose as a member.
func (cfg *Config) openPeerPorts() []string {
	if cfg.Server.PeerGuard.Authenticates() {
		return nil
	}
	return clientport.OffLoopback(cfg.Server.PeerListeners...)
}

// reachableByOtherHosts reports whether only access control can keep other hosts out.
func (cfg *Config) reachableByOtherHosts() bool {
	return cfg.openPeerPorts() != nil ||
		clientport.OffLoopback(slices.Concat(cfg.ClientListeners, cfg.httpListeners)...) != nil
}

const guardAdvice = "give every member --peer-secret-file, or https:// peer URLs with --peer-trusted-ca-file"

// objectionToAuth says why access control would be an illusion on this member, or is nil.
func (cfg *Config) objectionToAuth() error {
	open := cfg.openPeerPorts()
	if open == nil || cfg.Security.AllowOpenPeerPort {
		return nil
	}
	return errors.New("the peer port " + strings.Join(open, ", ") +
		" takes anyone for a member, which is a way round access control; " +
		guardAdvice + ", or --unsafe-open-peer-port if a firewall guards it")
}

// warnOfExposure names each socket that the network can reach and misuse.
func (cfg *Config) warnOfExposure(authEnabled bool) {
	logger := cfg.Server.Logger
	clientport.WarnOfExposure(logger, authEnabled, slices.Concat(cfg.ClientListeners, cfg.httpListeners)...)
	if cfg.Security.AllowOpenJobs && cfg.reachableByOtherHosts() && !authEnabled {
		logger.Warn("INSECURE: with --unsafe-open-jobs, anyone who can reach this member can run code on every " +
			"agent's machine")
	}
	if open := cfg.openPeerPorts(); open != nil {
		logger.Warn("INSECURE: anyone who can reach the peer port can pose as a member, and read and write every "+
			"key; "+guardAdvice, "addresses", open)
	} else if plain := clientport.OffLoopback(cfg.Server.PeerListeners...); plain != nil &&
		cfg.Server.PeerGuard.TLS == nil {
		logger.Warn("INSECURE: members talk in the clear, so whoever carries their packets can read and change every "+
			"key; use https:// peer URLs", "addresses", plain)
	}
}

// watchExposure warns of open ports, again whenever access control is turned on
// or off, and ends a member on which access control would be an illusion.
func (m *Member) watchExposure(cfg *Config) (stop func()) {
	if cfg.offLoopback() == nil {
		return func() {}
	}
	m.unsafe = make(chan error, 1)
	ctx, cancel := context.WithCancel(context.Background())
	var watching sync.WaitGroup
	watching.Go(func() {
		// Whether access control is on is known only once the log is applied, which any read waits for.
		catchUp, done := context.WithTimeout(ctx, catchUpTimeout)
		_, _ = m.server.Do(catchUp, ops.Batch(ops.Get([]byte{0})))
		done()
		for first, was := true, false; first || wake.After(ctx, exposureInterval); first = false {
			enabled := m.server.AuthEnabled()
			if objection := cfg.objectionToAuth(); enabled && objection != nil {
				m.unsafe <- fmt.Errorf("access control is on, but %w", objection)
				return
			}
			if first || enabled != was {
				cfg.warnOfExposure(enabled)
			}
			was = enabled
		}
	})
	return func() {
		cancel()
		watching.Wait()
	}
}
