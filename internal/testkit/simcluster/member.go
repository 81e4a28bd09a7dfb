package simcluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/testkit/simnet"
	"github.com/muster/muster/internal/tools/testbed/diskfault"
	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/server"
	"github.com/muster/muster/server/member"
)

const (
	clientPort, peerPort = 379, 380
	// segmentBytes is small, so that a log is cheap to copy and often begins a new segment.
	segmentBytes = 64 << 10
)

// Member is one member of a cluster, through all its restarts. Its methods may be called concurrently.
type Member struct {
	Name string
	// Endpoint and PeerAddr are the host:ports that clients and other members dial.
	Endpoint, PeerAddr string

	cluster *Cluster
	log     logBuffer
	id      atomic.Uint64
	latest  atomic.Pointer[process]
	// removed is set from when the member's removal is asked for, until it has been added again.
	removed atomic.Bool

	// lifecycle orders starts and kills, and guards the fields below it.
	lifecycle wake.Lock
	// generation numbers the data directory, which each kill replaces with a copy.
	generation int
	joined     bool
}

// process is one run of a member.
type process struct {
	sockets *simnet.Process
	disk    *diskfault.Disk
	dir     string
	stop    context.CancelFunc
	// member is nil until it has started.
	member           atomic.Pointer[member.Member]
	killed, diskFull atomic.Bool
	// done is closed once err is set.
	done chan struct{}
	err  error
}

func (p *process) running() bool { return p != nil && !p.killed.Load() && !wake.Closed(p.done) }

// NewMember appends one to Members that is not started. After the cluster's start, it must be added with Join.
func (c *Cluster) NewMember() *Member {
	c.named++
	name := fmt.Sprint("m", c.named)
	m := &Member{Name: name, cluster: c, lifecycle: wake.NewLock()}
	m.Endpoint, m.PeerAddr = c.Network.Address(name, clientPort), c.Network.Address(name, peerPort)
	c.Members = append(c.Members, m)
	return m
}

func (m *Member) String() string { return m.Name }

// ID returns the member's id in the cluster.
func (m *Member) ID() uint64 { return m.id.Load() }

// Log returns what the member has logged in all its runs.
func (m *Member) Log() string { return m.log.String() }

// Running reports whether the member has been started, and has not stopped since.
func (m *Member) Running() bool { return m.latest.Load().running() }

// DataDir returns the member's data directory, which is another after each kill.
func (m *Member) DataDir() string {
	m.lifecycle.Lock()
	defer m.lifecycle.Unlock()
	return m.dataDir()
}

func (m *Member) dataDir() string {
	return filepath.Join(m.cluster.dir, fmt.Sprint(m.Name, ".", m.generation))
}

// Restart starts the member, killing it first if need be. It does not wait for the member to serve.
func (m *Member) Restart() {
	m.lifecycle.Lock()
	defer m.lifecycle.Unlock()
	m.kill()
	m.start()
}

func (m *Member) start() {
	c := m.cluster
	p := &process{sockets: c.Network.NewProcess(m.Name), dir: m.dataDir(), done: make(chan struct{})}
	logger := newLogger(m.Name, liveWriter{io.MultiWriter(&m.log, c.log), p})
	p.disk = diskfault.NewDisk(logger)
	p.disk.SyncTime = c.config.SyncTime
	config, err := m.configure(p, logger)
	if !assert.NoError(c.t, err) {
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	p.stop = stop
	m.latest.Store(p)
	c.running.Go(func() {
		defer close(p.done)
		defer p.sockets.Kill()
		p.err = p.serve(ctx, config)
		switch {
		case p.killed.Load():
			assert.NoError(c.t, os.RemoveAll(p.dir))
		case p.err == nil, errors.Is(p.err, context.Canceled):
		case p.diskFull.Load() && errors.Is(p.err, syscall.ENOSPC), m.removed.Load() && saysRemoved(p.err):
			logger.Info("stopped, as it must", "cause", p.err)
		default:
			logger.Error("stopped by itself", "cause", p.err)
			c.t.Errorf("%s stopped by itself: %v", m, p.err)
		}
	})
}

func saysRemoved(err error) bool { return strings.Contains(err.Error(), "was removed") }

func (m *Member) configure(p *process, logger hclog.Logger) (member.Config, error) {
	clients, clientsErr := p.sockets.Listen(m.Endpoint)
	peers, peersErr := p.sockets.Listen(m.PeerAddr)
	config := member.Config{
		Server: server.Config{
			Name: m.Name, DataDir: p.dir, Existing: m.joined, Logger: logger,
			PeerListeners: []net.Listener{peers}, Dial: p.sockets.Dial, DiskFaults: p.disk.Hooks(),
		},
		ClientListeners: []net.Listener{clients},
		// The guards would ask the kernel whose these sockets are.
		Security: member.Security{AllowOpenPeerPort: true, AllowOpenJobs: true},
	}
	config.Server.DiskFaults.SegmentBytes = segmentBytes
	for _, peer := range m.cluster.Members {
		listed := server.Peer{Name: peer.Name, URLs: member.URLs([]string{peer.PeerAddr})}
		config.Server.InitialCluster = append(config.Server.InitialCluster, listed)
	}
	if adjust := m.cluster.config.Adjust; adjust != nil {
		adjust(&config.Server)
	}
	return config, errors.Join(clientsErr, peersErr)
}

// serve is what muster serve does.
func (p *process) serve(ctx context.Context, config member.Config) error {
	started, err := member.Start(ctx, config)
	if err != nil {
		return err
	}
	p.member.Store(started)
	return errors.Join(started.Wait(ctx), started.Close())
}

// Kill is SIGKILL. What the member has written stays, even if it was not synced.
func (m *Member) Kill() {
	m.lifecycle.Lock()
	defer m.lifecycle.Unlock()
	m.kill()
}

// kill cannot end goroutines. It cuts them off from the network, and leaves them a directory that nobody will
// read: the next run gets a copy, made at this instant. So nothing that they do as they close has any effect.
func (m *Member) kill() {
	m.cluster.whileStill(func() {
		p := m.latest.Load()
		if !p.running() {
			return
		}
		p.killed.Store(true)
		m.generation++
		if err := os.CopyFS(m.dataDir(), os.DirFS(p.dir)); !errors.Is(err, fs.ErrNotExist) {
			assert.NoError(m.cluster.t, err)
		}
		m.cluster.Logger.Info("killed", "member", m.Name)
		p.sockets.Kill()
		p.disk.Detach()
		p.stop()
	})
}

// Terminate is SIGTERM. It waits until the member has stopped, or ctx ends.
func (m *Member) Terminate(ctx context.Context) error {
	m.latest.Load().stop()
	return m.AwaitExit(ctx)
}

// AwaitExit waits until the member's latest run has ended, and returns its error.
func (m *Member) AwaitExit(ctx context.Context) error {
	p := m.latest.Load()
	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		return fmt.Errorf("%s is still running: %w", m, ctx.Err())
	}
}

func newLogger(name string, output io.Writer) hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{Name: name, Output: output, TimeFormat: "04:05.000000"})
}

// liveWriter drops what a process logs after it was killed.
type liveWriter struct {
	io.Writer
	process *process
}

func (w liveWriter) Write(line []byte) (int, error) {
	if w.process.killed.Load() {
		return len(line), nil
	}
	return w.Writer.Write(line)
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(line)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}
