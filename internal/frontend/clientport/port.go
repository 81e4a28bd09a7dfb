// Package clientport serves gRPC and HTTP on the same sockets, with the limits
// and timeouts that a port open to any client needs. It brings health checks,
// metrics and gRPC reflection; a member or a proxy adds its front ends.
package clientport

import (
	"context"
	"errors"
	"math"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/soheilhy/cmux"
	"golang.org/x/net/netutil"
	"google.golang.org/grpc"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"github.com/muster/muster/internal/api/grpccodec"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/origin"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// maxMessageBytes leaves room for a request's envelope, so that one just
	// over the limit is refused by name and not by gRPC.
	maxMessageBytes = request.MaxBytes + 1<<20
	maxHeaderBytes  = 64 << 10
	// Static windows spare every call the pings with which gRPC would size them. A stream's bounds what a client can
	// send before it is read; gRPC widens it for the one request that is being read.
	streamWindowBytes     = 1 << 20
	connectionWindowBytes = 2 << 20

	// readBufferBytes is held by every connection, idle or not. Large frames bypass it.
	readBufferBytes = 8 << 10
	// streamWorkers is so many because a write holds its worker until it has committed.
	streamWorkers = 512

	// greetingTimeout bounds a new connection's first bytes, and an HTTP request's header.
	greetingTimeout = 10 * time.Second
	httpReadTimeout = time.Minute
	httpIdleTimeout = 2 * time.Minute
	// A client that is silent for pingAfter is pinged, and dropped after pingTimeout more.
	pingAfter   = 30 * time.Second
	pingTimeout = 20 * time.Second
	// minPingInterval allows etcd's clients their pings, 5 s apart, even when the network bunches them.
	minPingInterval = 2 * time.Second
	// drainTimeout is how long Close lets calls finish. Waits and watches never do.
	drainTimeout = 500 * time.Millisecond
)

// Config describes what a Port reports about the service behind it.
type Config struct {
	// Trouble says why the service cannot serve now, or "" if it can. It must be cheap.
	Trouble func() string
	// Alarms, if set, fail /health, as in etcd. Readiness follows Trouble alone.
	Alarms func() []*pb.Alarm
	// Metrics is served at /metrics, with Go's and the process's added.
	Metrics *prometheus.Registry
	Logger  hclog.Logger
	Limits  Limits
	Hosts   Hosts
	// OwnerOnly refuses this machine's other users, except on the sockets of ServeProbes.
	OwnerOnly bool
}

// Port is one set of services on any number of sockets. Register on GRPC and
// HTTP before calling Serve.
type Port struct {
	GRPC Server
	HTTP *http.ServeMux
	// Self reaches GRPC with no socket, for HTTP handlers that translate.
	Self *grpc.ClientConn

	ownerOnly bool
	logger    hclog.Logger
	gate      *gate
	memory    *backpressure
	pipe      net.Listener
	web       *http.Server
	probes    *http.Server
	open      context.Context // ends every connection
	hangUp    context.CancelFunc
	listeners []net.Listener
	serving   sync.WaitGroup
	failed    chan error
}

// New returns a Port that is not yet serving.
func New(cfg Config) *Port {
	cfg.Limits = cfg.Limits.withDefaults()
	p := &Port{
		HTTP: http.NewServeMux(), ownerOnly: cfg.OwnerOnly, logger: cfg.Logger, memory: newBackpressure(cfg),
		failed: make(chan error, 1),
	}
	p.GRPC = Server{newGRPCServer(cfg.Limits), p.memory}
	p.pipe, p.Self = newPipe()
	p.open, p.hangUp = context.WithCancel(context.Background())
	p.web = newHTTPServer(cfg.Hosts.Guard(origin.Handler(releaseAfter(p.HTTP))), cfg.Logger)
	p.probes = newHTTPServer(cfg.Hosts.Guard(probesOf(p.HTTP)), cfg.Logger)
	p.gate = newGate(cfg, p.probes.Handler)
	if cfg.Limits.Memory != nil {
		go p.memory.reclaim(p.open)
	}
	reflection.Register(p.GRPC)
	registerHealth(p, cfg)
	cfg.Metrics.MustRegister(collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	p.HTTP.Handle("GET /metrics", promhttp.HandlerFor(cfg.Metrics, promhttp.HandlerOpts{}))
	return p
}

func newHTTPServer(handler http.Handler, logger hclog.Logger) *http.Server {
	return &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: greetingTimeout,
		ReadTimeout:       httpReadTimeout,
		IdleTimeout:       httpIdleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, c)
		},
		ErrorLog: logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Warn}),
	}
}

// metricsPath asks for no credential, even under access control.
const metricsPath = "/metrics"

var (
	healthPaths = []string{"/health", "/livez", "/readyz"}
	probePaths  = append([]string{metricsPath}, healthPaths...)
)

// probesOf serves what a monitor needs, and nothing that reads or writes keys.
func probesOf(all *http.ServeMux) http.Handler {
	probes := http.NewServeMux()
	for _, path := range probePaths {
		probes.Handle("GET "+path, all)
	}
	return probes
}

func newGRPCServer(limits Limits) *grpc.Server {
	return grpc.NewServer(
		grpc.ForceServerCodecV2(portCodec{grpccodec.Server()}),
		experimental.BufferPool(grpccodec.Buffers),
		grpc.MaxRecvMsgSize(maxMessageBytes),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.ConnectionTimeout(greetingTimeout),
		grpc.StaticStreamWindowSize(streamWindowBytes),
		grpc.StaticConnWindowSize(connectionWindowBytes),
		grpc.ReadBufferSize(readBufferBytes),
		grpc.KeepaliveParams(keepalive.ServerParameters{
			Time: pingAfter, Timeout: pingTimeout, MaxConnectionIdle: limits.Idle,
		}),
		grpc.MaxConcurrentStreams(uint32(min(limits.Streams, math.MaxInt32))),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{
			MinTime: minPingInterval, PermitWithoutStream: true,
		}),
		// Workers keep their grown stacks. A call that finds them all busy gets a goroutine.
		grpc.NumStreamWorkers(streamWorkers),
	)
}

// Serve takes over the listeners, and serves them in the background until Close.
func (p *Port) Serve(listeners ...net.Listener) {
	p.serving.Go(func() { _ = p.GRPC.Serve(boundListener{p.pipe, p.open}) }) // it ends with Close
	for _, listener := range listeners {
		p.listeners = append(p.listeners, listener)
		// A connection that starts as neither is closed.
		mux := cmux.New(p.admit(listener))
		mux.SetReadTimeout(greetingTimeout)
		grpcSide, httpSide := mux.Match(cmux.HTTP2()), mux.Match(cmux.HTTP1Fast(http.MethodPatch))
		mux.MatchWithWriters(tellNotToUseTLS)
		// These two end when the mux does, which reports why.
		p.serving.Go(func() { _ = p.GRPC.Serve(connListener{Listener: grpcSide, open: p.open, memory: p.memory}) })
		p.serving.Go(func() { _ = p.web.Serve(p.forHTTP(httpSide)) })
		mux.HandleError(pauseAfterAcceptError)
		p.serving.Go(func() { p.noteEnd(mux.Serve()) })
	}
}

// ServeWithoutGRPC is Serve for sockets that speak only HTTP.
func (p *Port) ServeWithoutGRPC(listeners ...net.Listener) { p.serveHTTP(p.web, listeners, p.admit) }

// ServeProbes is Serve for sockets that answer only for metrics and health.
func (p *Port) ServeProbes(listeners ...net.Listener) {
	p.serveHTTP(p.probes, listeners, func(listener net.Listener) net.Listener {
		return boundListener{netutil.LimitListener(listener, probeConnections), p.open}
	})
}

func (p *Port) admit(listener net.Listener) net.Listener {
	listener = boundListener{listener, p.open}
	if p.ownerOnly {
		listener = origin.WithoutOtherUsers(listener, refuseOtherUsers(p.logger))
	}
	return gatedListener{listener, p.gate}
}

func (p *Port) forHTTP(listener net.Listener) net.Listener {
	return connListener{Listener: listener, open: p.open, memory: p.memory, isHTTP: true}
}

func (p *Port) serveHTTP(server *http.Server, listeners []net.Listener, admit func(net.Listener) net.Listener) {
	for _, listener := range listeners {
		listener = admit(listener)
		p.listeners = append(p.listeners, listener)
		p.serving.Go(func() { p.noteEnd(server.Serve(p.forHTTP(listener))) })
	}
}

// noteEnd reports why a socket is no longer served, unless Close is the reason.
func (p *Port) noteEnd(err error) {
	if !errors.Is(err, net.ErrClosed) && !errors.Is(err, http.ErrServerClosed) {
		select {
		case p.failed <- err:
		default:
		}
	}
}

// pauseAfterAcceptError keeps the mux from spinning while file descriptors are short.
func pauseAfterAcceptError(err error) bool {
	if _, accepting := errors.AsType[*net.OpError](err); accepting && !errors.Is(err, net.ErrClosed) {
		time.Sleep(50 * time.Millisecond)
	}
	return true
}

// Failed receives if a socket stops accepting connections for good.
func (p *Port) Failed() <-chan error { return p.failed }

// Close stops accepting, gives calls half a second to finish, and ends every
// connection. It returns once the gRPC handlers have.
func (p *Port) Close() {
	CloseAll(p.listeners)
	ctx, cancel := context.WithTimeout(p.open, drainTimeout)
	defer cancel()
	context.AfterFunc(ctx, p.hangUp)
	p.serving.Go(func() { _ = p.web.Shutdown(ctx) }) // running out of time is its only failure
	p.serving.Go(func() { _ = p.probes.Shutdown(ctx) })
	p.GRPC.GracefulStop()
	p.serving.Wait()
	_ = p.Self.Close() // it fails only if closed before
}
