// Package member assembles one whole member: a server, its sockets, and the front
// ends on its client port.
package member

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/frontend/eggroll"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/frontend/native"
	"github.com/muster/muster/internal/frontend/web"
	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/server"
)

// Config describes a member.
type Config struct {
	// Server is passed on, with its Metrics replaced by the member's own registry.
	// Without ClientURLs, the client sockets' addresses are advertised.
	Server server.Config
	// Etcd has the settings of the etcd front end.
	Etcd     etcd.Config
	Security Security
	// Port bounds what the client port holds. Its Memory is replaced by the server's.
	Port clientport.Limits
	// ListenClients and ListenPeers are host:port addresses to listen on, with
	// https:// before those that have TLS.
	ListenClients, ListenPeers []string
	// ListenHTTP are further addresses for the client port's HTTP, and
	// ListenMetrics for its metrics and health checks alone.
	ListenHTTP, ListenMetrics []string
	// ClientListeners, like Server.PeerListeners, are sockets that are open
	// already. The member owns them, even if Start fails.
	ClientListeners []net.Listener

	httpListeners, metricsListeners []net.Listener
}

// Member is a running member.
type Member struct {
	server    *server.Server
	port      *clientport.Port
	endpoints []string
	// unsafe yields if the member must not go on as it is configured.
	unsafe chan error
	close  func() error
}

// Start starts a member. It does not wait for a quorum.
func Start(ctx context.Context, cfg Config) (_ *Member, err error) {
	defer func() {
		if err != nil {
			clientport.CloseAll(slices.Concat(cfg.ClientListeners, cfg.httpListeners, cfg.metricsListeners,
				cfg.Server.PeerListeners))
		}
	}()
	if cfg.Server.Logger == nil {
		cfg.Server.Logger = hclog.NewNullLogger()
	}
	metrics := prometheus.NewRegistry()
	cfg.Server.Metrics = metrics
	cfg.Server.ReplyBacklog = clientport.ReplyBacklog
	cfg.Port.Memory = cfg.Server.Limits.Memory
	if !cfg.Security.IgnoreCertificateNames {
		cfg.Server.CertificateName = clientport.CertificateName
	}
	// Certificates and sockets come first, so that a mistake leaves no data directory behind.
	var clientTLS *certs.Server
	if clientTLS, cfg.Server.PeerGuard, err = cfg.Security.load(cfg.Server.Logger, metrics); err != nil {
		return nil, err
	}
	if err := cfg.listen(ctx, clientTLS); err != nil {
		return nil, err
	}
	m := &Member{}
	for _, listener := range cfg.ClientListeners {
		m.endpoints = append(m.endpoints, clientport.Address(listener))
	}
	if len(cfg.Server.ClientURLs) == 0 {
		cfg.Server.ClientURLs = URLs(m.endpoints)
	}
	cfg.Server.GuardsJobs = cfg.Server.GuardsJobs || (cfg.reachableByOtherHosts() && !cfg.Security.AllowOpenJobs)
	cfg.Server.CanEnableAuth = cfg.objectionToAuth
	guardJobs, err := cfg.guardLoopback()
	if err != nil {
		return nil, err
	}
	if m.server, err = server.Start(ctx, cfg.Server); err != nil {
		return nil, err
	}

	m.port = clientport.New(clientport.Config{
		Trouble: m.Trouble, Alarms: m.server.Alarms, Metrics: metrics, Limits: cfg.Port,
		OwnerOnly: cfg.Security.OwnerOnly,
		Hosts:     m.hosts(cfg.hostNames()),
		Logger:    cfg.Server.Logger.Named("clients"),
	})
	store := jobGuard{Server: m.server}
	if guardJobs {
		store.accessControlled = m.accessControlled
	}
	native.RegisterStreams(m.port.GRPC, store)
	native.RegisterStore(m.port.GRPC, store)
	native.RegisterFiles(m.port.GRPC, store)
	native.RegisterScheduler(m.port.GRPC, store)
	etcd.Register(m.port, store, m.Trouble, cfg.Etcd)
	eggroll.Register(m.port.GRPC, store, eggroll.Config{})
	web.Register(m.port, store, m.Trouble)
	m.port.Serve(cfg.ClientListeners...)
	m.port.ServeWithoutGRPC(cfg.httpListeners...)
	m.port.ServeProbes(cfg.metricsListeners...)
	stopWatching := m.watchExposure(&cfg)
	m.close = sync.OnceValue(func() error {
		stopWatching()
		// Clients are told to leave while they can still hear it, and calls
		// drain while the server can still answer them.
		m.server.HandOver()
		m.port.Close()
		return m.server.Close()
	})
	return m, nil
}

func (cfg *Config) listen(ctx context.Context, clientTLS *certs.Server) error {
	clients, err := clientport.ListenWithTLS(ctx, "clients", clientTLS, cfg.ListenClients...)
	if err != nil {
		return err
	}
	for _, given := range cfg.ClientListeners {
		if clientTLS != nil {
			given = clientport.Secure(given, clientTLS)
		}
		clients = append(clients, given)
	}
	cfg.ClientListeners = clients
	cfg.httpListeners, err = clientport.ListenWithTLS(ctx, "HTTP clients", clientTLS, cfg.ListenHTTP...)
	if err != nil {
		return err
	}
	cfg.metricsListeners, err = clientport.ListenWithTLS(ctx, "metrics", clientTLS, cfg.ListenMetrics...)
	if err != nil {
		return err
	}
	peers, err := clientport.Listen(ctx, "peers", cfg.ListenPeers...)
	cfg.Server.PeerListeners = append(peers, cfg.Server.PeerListeners...)
	return err
}

// URLs turns addresses into the form that members advertise.
func URLs(addresses []string) []string {
	urls := make([]string, len(addresses))
	for i, address := range addresses {
		if urls[i] = address; !strings.HasPrefix(address, clientport.HTTPS) {
			urls[i] = "http://" + address
		}
	}
	return urls
}

// Endpoints returns the host:port of each client socket, after https:// if it has TLS.
func (m *Member) Endpoints() []string { return m.endpoints }

// Server returns the member itself, which is a backend with no network in between.
func (m *Member) Server() *server.Server { return m.server }

// Trouble says why the member cannot serve now, or "" if it can.
func (m *Member) Trouble() string { return m.server.Health().GetTrouble() }

// Wait returns nil when ctx ends, or sooner an error if the member cannot go on.
// Either way it is still to be closed.
func (m *Member) Wait(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case err := <-m.server.Failed():
		return fmt.Errorf("the member cannot go on: %w", err)
	case err := <-m.unsafe:
		return err
	case err := <-m.port.Failed():
		return fmt.Errorf("the client port has failed: %w", err)
	}
}

// Close hands leadership over and stops the member. It may be called more than once.
func (m *Member) Close() error { return m.close() }
