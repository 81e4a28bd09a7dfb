// Package proxy implements `muster proxy`. It serves the protocols whose clients cannot fail over between servers,
// using the Go client, which can.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/frontend/eggroll"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/security/certs"
)

const (
	// shutdownGrace is how long a stopping proxy tries to finish the writes that
	// its TCPStore clients believe to be done.
	shutdownGrace = 10 * time.Second
	// troublePeriod is how often the proxy checks whether to log a change in the cluster's availability.
	troublePeriod = time.Second
)

// Config says what a proxy serves, and where. An empty address is not served.
type Config struct {
	// Store is confined to the proxy's prefix, if it has one.
	Store *client.Client
	// Cluster is Store without its prefix. With it, callers of RPCAddr can use a lease
	// that was not granted through the prefix, if all its keys lie there.
	Cluster *client.Client
	Logger  hclog.Logger
	// LendIdentity makes callers of RPCAddr that have no token act as Store's user, confined to its prefix. TCPStore
	// clients always do.
	LendIdentity bool
	// AllowOpenJobs makes RPCAddr accept jobs even though unauthenticated callers could submit them.
	AllowOpenJobs bool
	// TorchAddr serves PyTorch's TCPStore, from Namespace.
	TorchAddr, Namespace string
	// TorchNetworks lists the other hosts that may use TorchAddr. If it is empty, TorchAddr must be on loopback.
	TorchNetworks []netip.Prefix
	// RPCAddr serves the gRPC protocols, with TLS if it begins with https://.
	RPCAddr string
	TLS     *certs.ServerOptions
	// MetricsAddr serves metrics and health alone.
	MetricsAddr string
	// HostWhitelist adds to the names by which plain HTTP may reach RPCAddr and MetricsAddr.
	HostWhitelist []string
	// Port bounds what the callers at RPCAddr can make the proxy hold. Its Memory holds for TorchAddr too.
	Port clientport.Limits

	// Listen, if set, opens RPCAddr and TorchAddr in place of the real network, and without TLS.
	Listen func(address string) (net.Listener, error)

	metrics *prometheus.Registry
	meter   *metering.Meter
}

// Run serves until ctx ends. It listens whether or not the cluster can be reached.
func Run(ctx context.Context, cfg Config) (err error) {
	var failed <-chan error
	cfg.metrics = prometheus.NewRegistry()
	cfg.meter = metering.NewMeter(cfg.Logger)
	cfg.metrics.MustRegister(cfg.meter, metering.Flag("muster_proxy_connected",
		"Whether the proxy has a member that can serve.", func() bool { return cfg.trouble() == "" }))
	if cfg.RPCAddr != "" || cfg.MetricsAddr != "" {
		port := clientport.New(clientport.Config{
			Trouble: cfg.trouble, Metrics: cfg.metrics, Limits: cfg.Port, Hosts: cfg.hosts(), Logger: cfg.Logger,
		})
		defer port.Close()
		if err := errors.Join(cfg.serveRPC(ctx, port), cfg.serveMetrics(ctx, port)); err != nil {
			return err
		}
		failed = port.Failed()
	}
	if cfg.TorchAddr != "" {
		server, listenErr := cfg.serveTorch(ctx)
		if listenErr != nil {
			return listenErr
		}
		defer func() {
			grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownGrace)
			defer cancel()
			err = errors.Join(err, server.Shutdown(grace))
		}()
	}

	// During an outage clients just block, so the log has to say why.
	for away, tick := false, time.Tick(troublePeriod); ; {
		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return fmt.Errorf("the gRPC port has failed: %w", err)
		case <-tick:
		}
		trouble := cfg.trouble()
		switch {
		case trouble != "" && !away:
			cfg.Logger.Warn("holding calls until the cluster can serve", "reason", trouble)
		case trouble == "" && away:
			cfg.Logger.Info("the cluster is serving")
		}
		away = trouble != ""
	}
}

func (cfg Config) listen(ctx context.Context, who string, tls *certs.Server, address string) ([]net.Listener, error) {
	if cfg.Listen == nil {
		return clientport.ListenWithTLS(ctx, who, tls, address)
	}
	listener, err := cfg.Listen(address)
	return []net.Listener{listener}, err
}

func (cfg Config) trouble() string {
	if err := cfg.Store.Trouble(); err != nil {
		return err.Error()
	}
	return ""
}

// relay is the store as the callers of RPCAddr see it.
func (cfg Config) relay() *client.Client {
	if cfg.LendIdentity {
		return cfg.Store.Confined()
	}
	return cfg.Store.WithToken(auth.Nobody)
}

// viewOfCaller is relay for a file transfer, which has no Request to carry the caller's credential.
func (cfg Config) viewOfCaller(ctx context.Context) (backend.Files, error) {
	view := cfg.relay()
	if credential := auth.Credential(ctx); credential != "" {
		view = cfg.Store.WithToken(credential)
	}
	if prefix := cfg.Store.Prefix(); prefix != "" {
		return view.Confined(), checkJobsHaveOwners(ctx, cfg.Store, prefix)
	}
	return view, nil
}

func (cfg Config) serveRPC(ctx context.Context, port *clientport.Port) (err error) {
	if cfg.RPCAddr == "" {
		return nil
	}
	var secure *certs.Server
	if cfg.TLS != nil {
		if secure, err = certs.NewServer(*cfg.TLS, cfg.Logger); err != nil {
			return err
		}
	}
	metering.RegisterExpiries(cfg.metrics, "client", secure.Expiries())
	listeners, err := cfg.listen(ctx, "gRPC clients", secure, cfg.RPCAddr)
	if err != nil {
		return err
	}
	store := metering.Backend{
		Backend: shareWatches(cfg.guardUsers(cfg.confine(cfg.guardedRelay(listeners)))),
		Meter:   cfg.meter, Shedder: &metering.Shedder{Memory: cfg.Port.Memory},
	}
	etcd.Register(port, store, cfg.trouble, etcd.Config{
		ProxyAddress: listeners[0].Addr().String(), ProxyTLS: secure != nil,
	})
	eggroll.Register(port.GRPC, meteredFiles{store, cfg.viewOfCaller}, eggroll.Config{VetoJobs: cfg.jobVeto(listeners)})
	port.Serve(listeners...)
	clientport.WarnOfExposure(cfg.Logger, false, listeners...)
	cfg.Logger.Info("serving gRPC", "address", listeners[0].Addr(), "prefix", cfg.Store.Prefix())
	return nil
}

func (cfg Config) serveMetrics(ctx context.Context, port *clientport.Port) error {
	if cfg.MetricsAddr == "" {
		return nil
	}
	listeners, err := clientport.Listen(ctx, "metrics", cfg.MetricsAddr)
	if err == nil {
		port.ServeProbes(listeners...)
		cfg.Logger.Info("serving metrics", "url", "http://"+listeners[0].Addr().String()+"/metrics")
	}
	return err
}

func (cfg Config) serveTorch(ctx context.Context) (*tcpstore.Server, error) {
	listeners, err := cfg.listen(ctx, "TCPStore clients", nil, cfg.TorchAddr)
	if err != nil {
		return nil, err
	}
	if open := clientport.OffLoopback(listeners...); open != nil && len(cfg.TorchNetworks) == 0 {
		_ = listeners[0].Close()
		return nil, fmt.Errorf("other hosts can reach --torch at %s, and TCPStore has no login, "+
			"so any of them could run code in the job: listen on loopback, or name the job's hosts with --torch-allow",
			open[0])
	}
	store := cfg.Store.WithPrefix(keyrange.Segment(cfg.Namespace)).Confined()
	host, _ := os.Hostname() // only a label
	cfg.Logger.Info("serving TCPStore", "address", listeners[0].Addr(), "prefix", store.Prefix())
	// It sheds nothing: these clients cannot be refused, so the server stops reading instead.
	metered := metering.Backend{Backend: store, Meter: cfg.meter, Shedder: &metering.Shedder{}}
	server := tcpstore.Serve(listeners[0], tcpstore.Config{
		Store: metered, Meter: cfg.meter, Logger: cfg.Logger, Waiter: host, Gate: allowedNetworks(cfg.TorchNetworks),
		Memory: cfg.Port.Memory,
	})
	cfg.metrics.MustRegister(
		metering.Gauge("muster_tcpstore_connections",
			"Connected TCPStore clients.", func() int64 { connections, _ := server.Counts(); return connections }),
		metering.Gauge("muster_tcpstore_writes_pending", "Their writes that the cluster has yet to confirm.",
			func() int64 { _, writes := server.Counts(); return writes }))
	return server, nil
}
