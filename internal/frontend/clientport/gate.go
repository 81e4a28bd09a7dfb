package clientport

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"

	"github.com/muster/muster/internal/api/metering"
)

const (
	// spareFiles are kept from clients. A member that cannot open its next log
	// file has to stop, and one that cannot dial its peers has no quorum.
	spareFiles = 256
	// connectionBytes is the part of the memory limit that each connection needs. An idle one takes a third of it.
	connectionBytes = 128 << 10
	// usualConnections is the least that a member must take to serve the hosts of a large job.
	usualConnections = 1 << 14
	// probeConnections bounds the sockets that serve only metrics and health.
	probeConnections = 32

	raiseFileLimit = "raise the open-file limit (ulimit -n, or LimitNOFILE under systemd)"
)

// gate admits a limited number of connections. Over the limit, it still answers a monitor.
type gate struct {
	most                    int64
	open                    atomic.Int64
	refusal                 string
	refuser                 refuser
	probes                  http.Handler
	refused                 prometheus.Counter
	logger                  hclog.Logger
	logRefusal, logShortage rate.Sometimes
}

func fileLimit() int64 {
	var files syscall.Rlimit
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // fails only for an unknown resource
	return int64(min(files.Cur, 1<<31))
}

func newGate(cfg Config, probes http.Handler) *gate {
	files := fileLimit()
	spare := min(spareFiles, files/2)
	g := &gate{most: int64(cfg.Limits.Connections), refuser: refuser{most: spare / 4}, probes: probes, logger: cfg.Logger}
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
	g.refused = prometheus.NewCounter(prometheus.CounterOpts{
		Name: "muster_connections_refused_total", Help: "Connections that came over the limit.",
	})
	cfg.Metrics.MustRegister(g.refused,
		metering.Gauge("muster_connections", "Open connections of gRPC and HTTP clients.", g.open.Load),
		metering.Gauge("muster_connections_limit", "The most connections that the flags and the open-file limit allow.",
			func() int64 { return g.most }))
	return g
}

func (g *gate) refuse(w http.ResponseWriter, r *http.Request) {
	message := g.refusal
	if r.Method == http.MethodGet && slices.Contains(probePaths, r.URL.Path) {
		w.Header().Set("Connection", "close")
		g.probes.ServeHTTP(w, r)
		return
	}
	if strings.HasPrefix(r.URL.Path, "/etcdserverpb.") {
		message = rpctypes.ErrTooManyRequests.Error()
	}
	writeRefusal(w, r, http.StatusTooManyRequests, codes.ResourceExhausted, message)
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
		l.refused.Inc()
		l.logRefusal.Do(func() { l.logger.Warn("refusing connections", "reason", l.refusal) })
		l.refuser.turnAway(conn, l.refuse)
	}
}

// counted returns nil if there is no room, and else a connection that counts until it is closed.
func counted(conn net.Conn, count *atomic.Int64, most int64) net.Conn {
	if count.Add(1) > most {
		count.Add(-1)
		return nil
	}
	return &hookedConn{conn, sync.OnceFunc(func() { count.Add(-1) })}
}
