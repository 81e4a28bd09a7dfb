// Package node assembles one whole member: a server, its sockets, and the front
// ends on its client port.
package node

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/internal/certs"
	"github.com/muster/muster/internal/clientport"
	"github.com/muster/muster/internal/frontend/eggroll"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/frontend/native"
	"github.com/muster/muster/internal/frontend/web"
	"github.com/muster/muster/server"
)

// Config describes a member.
type Config struct {
	// Server is passed on, with its Metrics replaced by the node's own registry.
	// Without ClientURLs, the client sockets' addresses are advertised.
	Server server.Config
	// Etcd has the settings of the etcd front end.
	Etcd     etcd.Config
	Security Security
	// Port bounds what the client port holds.
	Port clientport.Limits
	// ListenClients and ListenPeers are host:port addresses to listen on, with
	// https:// before those that have TLS.
	ListenClients, ListenPeers []string
	// ListenHTTP are further addresses for the client port's HTTP, and
	// ListenMetrics for its metrics and health checks alone.
	ListenHTTP, ListenMetrics []string
	// ClientListeners, like Server.PeerListeners, are sockets that are open
	// already. The node owns them, even if Start fails.
	ClientListeners []net.Listener

	httpListeners, metricsListeners []net.Listener
}

// Node is a running member.
type Node struct {
	server    *server.Server
	port      *clientport.Port
	endpoints []string
	// unsafe yields if the member must not go on as it is configured.
	unsafe chan error
	close  func() error
}

// Start starts a member. It does not wait for a quorum.
func Start(ctx context.Context, cfg Config) (_ *Node, err error) {
	defer func() {
		if err != nil {
			clientport.CloseAll(slices.Concat(cfg.ClientListeners, cfg.httpListeners, cfg.metricsListeners, cfg.Server.PeerListeners))
		}
	}()
	if cfg.Server.Logger == nil {
		cfg.Server.Logger = hclog.NewNullLogger()
	}
	metrics := prometheus.NewRegistry()
	cfg.Server.Metrics, cfg.Server.AwaitRoom = metrics, clientport.AwaitRoom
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
	n := &Node{}
	for _, listener := range cfg.ClientListeners {
		n.endpoints = append(n.endpoints, clientport.Address(listener))
	}
	if len(cfg.Server.ClientURLs) == 0 {
		cfg.Server.ClientURLs = URLs(n.endpoints)
	}
	cfg.Server.GuardsJobs = cfg.Server.GuardsJobs || (cfg.openToStrangers() && !cfg.Security.AllowOpenJobs)
	cfg.Server.CanEnableAuth = cfg.objectionToAuth
	if n.server, err = server.Start(cfg.Server); err != nil {
		return nil, err
	}

	n.port = clientport.New(clientport.Config{Trouble: n.Trouble, Alarms: n.server.Alarms, Metrics: metrics, Limits: cfg.Port, Logger: cfg.Server.Logger.Named("clients")})
	native.RegisterStreams(n.port.GRPC, n.server)
	native.RegisterStore(n.port.GRPC, n.server)
	native.RegisterFiles(n.port.GRPC, n.server)
	native.RegisterScheduler(n.port.GRPC, n.server)
	etcd.Register(n.port, n.server, n.Trouble, cfg.Etcd)
	eggroll.Register(n.port.GRPC, n.server, eggroll.Config{})
	web.Register(n.port, n.server, n.Trouble)
	n.port.Serve(cfg.ClientListeners...)
	n.port.ServeWithoutGRPC(cfg.httpListeners...)
	n.port.ServeProbes(cfg.metricsListeners...)
	stopWatching := n.watchExposure(&cfg)
	n.close = sync.OnceValue(func() error {
		stopWatching()
		// Clients are told to leave while they can still hear it, and calls
		// drain while the server can still answer them.
		n.server.HandOver()
		n.port.Close()
		return n.server.Close()
	})
	return n, nil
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
	if cfg.httpListeners, err = clientport.ListenWithTLS(ctx, "HTTP clients", clientTLS, cfg.ListenHTTP...); err != nil {
		return err
	}
	if cfg.metricsListeners, err = clientport.ListenWithTLS(ctx, "metrics", clientTLS, cfg.ListenMetrics...); err != nil {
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
func (n *Node) Endpoints() []string { return n.endpoints }

// Server returns the member itself, which is a backend with no network in between.
func (n *Node) Server() *server.Server { return n.server }

// Trouble says why the member cannot serve now, or "" if it can.
func (n *Node) Trouble() string { return n.server.Health().GetTrouble() }

// Wait returns nil when ctx ends, or sooner an error if the member cannot go on.
// Either way it is still to be closed.
func (n *Node) Wait(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case err := <-n.server.Failed():
		return fmt.Errorf("the member cannot go on: %w", err)
	case err := <-n.unsafe:
		return err
	case err := <-n.port.Failed():
		return fmt.Errorf("the client port has failed: %w", err)
	}
}

// Close hands leadership over and stops the member. It may be called more than once.
func (n *Node) Close() error { return n.close() }
