// Package proxy is `muster proxy`: it serves the protocols whose clients cannot
// change servers, from a client that can.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/clientport"
	"github.com/muster/muster/internal/frontend/eggroll"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/keyrange"
)

const (
	// shutdownGrace is how long a stopping proxy tries to finish the writes that
	// its TCPStore clients believe to be done.
	shutdownGrace = 10 * time.Second
	// troublePeriod is how often the log may report on the cluster.
	troublePeriod = time.Second
)

// Config says what a proxy serves, and where. An empty address is not served.
type Config struct {
	// Store is confined to the proxy's prefix, if it has one.
	Store  *client.Client
	Logger hclog.Logger
	// TorchAddr serves PyTorch's TCPStore, from Namespace.
	TorchAddr, Namespace string
	// RPCAddr serves the gRPC protocols.
	RPCAddr string
}

// Run serves until ctx ends. It listens whether or not the cluster can be reached.
func Run(ctx context.Context, cfg Config) (err error) {
	var failed <-chan error
	if cfg.RPCAddr != "" {
		port, err := cfg.serveRPC(ctx)
		if err != nil {
			return err
		}
		defer port.Close()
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

	// Clients only stall in an outage, so the log has to say why.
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

func (cfg Config) trouble() string {
	if err := cfg.Store.Trouble(); err != nil {
		return err.Error()
	}
	return ""
}

func (cfg Config) serveRPC(ctx context.Context) (*clientport.Port, error) {
	listeners, err := clientport.Listen(ctx, "gRPC clients", cfg.RPCAddr)
	if err != nil {
		return nil, err
	}
	port := clientport.New(clientport.Config{Trouble: cfg.trouble, Metrics: prometheus.NewRegistry(), Logger: cfg.Logger})
	etcd.Register(port, cfg.Store, cfg.trouble, etcd.Config{ProxyAddress: listeners[0].Addr().String()})
	eggroll.Register(port.GRPC, cfg.Store)
	port.Serve(listeners...)
	cfg.Logger.Info("serving gRPC", "address", listeners[0].Addr(), "prefix", cfg.Store.Prefix())
	return port, nil
}

func (cfg Config) serveTorch(ctx context.Context) (*tcpstore.Server, error) {
	listeners, err := clientport.Listen(ctx, "TCPStore clients", cfg.TorchAddr)
	if err != nil {
		return nil, err
	}
	store := cfg.Store.WithPrefix(keyrange.Segment(cfg.Namespace))
	host, _ := os.Hostname() // only a label
	cfg.Logger.Info("serving TCPStore", "address", listeners[0].Addr(), "prefix", store.Prefix())
	return tcpstore.Serve(listeners[0], tcpstore.Config{Store: store, Logger: cfg.Logger, Waiter: host}), nil
}
