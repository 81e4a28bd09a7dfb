package clientport

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"

	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/util/oneconn"
)

const (
	// spareFiles are kept from clients. A member that cannot open its next log
	// file has to stop, and one that cannot dial its peers has no quorum.
	spareFiles = 256
	// connectionBytes is the part of the memory limit that each connection needs. An idle one takes a third of it.
	connectionBytes = 128 << 10
	// usualConnections is the least that a member must take to serve the hosts of a large job.
	usualConnections = 1 << 14
	// refusalTimeout is how long a caller over the limit has to ask, and be told why not.
	refusalTimeout = 3 * time.Second
	// probeConnections bounds the sockets that serve only metrics and health.
	probeConnections = 32

	raiseFileLimit = "raise the open-file limit (ulimit -n, or LimitNOFILE under systemd)"
)

// gate admits a limited number of connections. A few more are kept just long
// enough to tell their callers why not, or to answer a monitor, and the rest are closed.
type gate struct {
	most, mostRefusing int64
	open, refusing     atomic.Int64
	refusal            string
	refuser            *http.Server
	refused            prometheus.Counter
	logger             hclog.Logger
	logRefusal         rate.Sometimes
	logShortage        rate.Sometimes
}

func fileLimit() int64 {
	var files syscall.Rlimit
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // fails only for an unknown resource
	return int64(min(files.Cur, 1<<31))
}

func newGate(cfg Config, probes http.Handler) *gate {
	files := fileLimit()
	spare := min(spareFiles, files/2)
	g := &gate{most: int64(cfg.Limits.Connections), mostRefusing: spare / 4, logger: cfg.Logger}
	g.logRefusal.Interval, g.logShortage.Interval = metering.LogPeriod, metering.LogPeriod
	remedy := "raise --max-connections"
	if memory := cfg.Limits.Memory; memory != nil && memory.Bytes()/connectionBytes < g.most {
		g.most, remedy = memory.Bytes()/connectionBytes, "raise its "+memory.String()
	}
	if files-spare < g.most {
		g.most, remedy = files-spare, fmt.Sprintf("it may open %d files: %s", files, raiseFileLimit)
		if g.most < usualConnections {
			g.logger.Warn("few clients can connect; "+raiseFileLimit, "limit", files, "connections", g.most)
		}
	}
	g.refusal = fmt.Sprintf("muster: this server has reached its limit of %d connections; %s", g.most, remedy)
	g.refuser = newRefuser(g.refuse(probes), cfg.Logger)
	g.refused = prometheus.NewCounter(prometheus.CounterOpts{
		Name: "muster_connections_refused_total", Help: "Connections that came over the limit.",
	})
	cfg.Metrics.MustRegister(g.refused,
		metering.Gauge("muster_connections", "Open connections of gRPC and HTTP clients.", g.open.Load),
		metering.Gauge("muster_connections_limit", "The most connections that the flags and the open-file limit allow.",
			func() int64 { return g.most }))
	return g
}

func (g *gate) refuse(probes http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "close")
		switch {
		case isGRPC(r):
			message := g.refusal
			if strings.HasPrefix(r.URL.Path, "/etcdserverpb.") {
				message = rpctypes.ErrTooManyRequests.Error()
			}
			writeGRPCError(w, codes.ResourceExhausted, message)
		case r.Method == http.MethodGet && slices.Contains(probePaths, r.URL.Path):
			probes.ServeHTTP(w, r)
		default:
			tooManyRequests(w, g.refusal)
		}
	})
}

func tooManyRequests(w http.ResponseWriter, message string) {
	writeError(w, http.StatusTooManyRequests, codes.ResourceExhausted, message)
}

// writeError has the form of the JSON gateway's errors.
func writeError(w http.ResponseWriter, status int, code codes.Code, message string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	// It fails only if the caller has gone.
	_ = json.NewEncoder(w).Encode(map[string]any{"code": int(code), "message": message})
}

type gatedListener struct {
	net.Listener
	*gate
}

func (l gatedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
			l.logShortage.Do(func() {
				l.logger.Error("out of file descriptors, so new clients must wait: "+raiseFileLimit, "limit",
					fileLimit(), "error", err)
			})
		}
		if err != nil {
			return nil, err
		}
		if admitted := counted(conn, &l.open, l.most); admitted != nil {
			return admitted, nil
		}
		l.turnAway(conn)
	}
}

func (g *gate) turnAway(conn net.Conn) {
	g.refused.Inc()
	g.logRefusal.Do(func() { g.logger.Warn("refusing connections", "reason", g.refusal) })
	kept := counted(conn, &g.refusing, g.mostRefusing)
	if kept == nil {
		_ = conn.Close()
		return
	}
	time.AfterFunc(refusalTimeout, func() { _ = kept.Close() })
	_ = g.refuser.Serve(oneconn.Listener(kept)) // it returns at once, and serves in the background
}

// counted returns nil if there is no room, and else a connection that counts until it is closed.
func counted(conn net.Conn, count *atomic.Int64, most int64) net.Conn {
	if count.Add(1) > most {
		count.Add(-1)
		return nil
	}
	return &countedConn{conn, sync.OnceFunc(func() { count.Add(-1) })}
}

type countedConn struct {
	net.Conn
	uncount func()
}

func (c *countedConn) Close() error {
	c.uncount()
	return c.Conn.Close()
}
