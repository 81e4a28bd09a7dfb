package testbed

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/muster/muster/internal/tools/testbed/diskfault"
	"github.com/muster/muster/internal/util/ports"
)

// Member is one member of a cluster, through all its restarts.
type Member struct {
	Name, DataDir, LogPath string
	// Endpoint is the host:port for clients in the caller's own network. It is a
	// relay, subject to the faults of Clients.
	Endpoint string
	// ListenAddr is the client port itself.
	ListenAddr string
	// PeerAddr is the host:port that other members dial.
	PeerAddr string
	// Host is nil on loopback.
	Host *Host
	// Binary is what the member runs at its next start. At first it is the Config's.
	Binary string

	cluster        *Cluster
	peerListenAddr string
	joined         bool
	ports          []*ports.Port
	clients, peers *relay
	id             atomic.Uint64
	disk           atomic.Pointer[diskfault.Remote] // of the latest process

	mu           sync.Mutex
	process      *Process
	exitExpected bool // the process was told to end
	paused       bool
	crashed      error // of earlier processes
}

func (m *Member) String() string { return m.Name }

// ID returns the member's id in the cluster.
func (m *Member) ID() uint64 { return m.id.Load() }

// wire gives the member its addresses and relays.
func (m *Member) wire() (err error) {
	if m.Host != nil {
		m.ListenAddr, m.peerListenAddr = m.Host.IP+":2379", m.Host.IP+":2380"
		m.PeerAddr = m.peerListenAddr
	} else {
		for _, addr := range []*string{&m.ListenAddr, &m.peerListenAddr} {
			if given := &m.cluster.config.Addrs; len(*given) > 0 {
				*addr, *given = (*given)[0], (*given)[1:]
				continue
			}
			port, err := ports.Reserve()
			if err != nil {
				return err
			}
			m.ports, *addr = append(m.ports, port), port.Addr
		}
		if m.cluster.config.Direct {
			m.Endpoint, m.PeerAddr = m.ListenAddr, m.peerListenAddr
			return nil
		}
		dialPeerPort := func(ctx context.Context) (net.Conn, error) { return dialTCP(ctx, m.peerListenAddr) }
		if m.peers, err = startRelay(dialPeerPort, readDialer); err != nil {
			return err
		}
		m.PeerAddr = m.peers.addr()
	}
	if m.clients, err = startRelay(m.dial, anonymous); err != nil {
		return err
	}
	m.Endpoint = m.clients.addr()
	return nil
}

func (m *Member) unwire() {
	m.detachDisk()
	for _, r := range m.relays() {
		r.close()
	}
	for _, port := range m.ports {
		port.Release()
	}
}

func (m *Member) relays() []*relay {
	return slices.DeleteFunc([]*relay{m.clients, m.peers}, func(r *relay) bool { return r == nil })
}

// dial connects to the client port, past the relay.
func (m *Member) dial(ctx context.Context) (net.Conn, error) {
	if m.Host != nil {
		return m.Host.bridge.Dial(ctx, m.ListenAddr)
	}
	return dialTCP(ctx, m.ListenAddr)
}

// Command returns the command that runs the member.
func (m *Member) Command() *exec.Cmd {
	command, advertised := exec.Command, m.Endpoint
	if m.Host != nil {
		command, advertised = m.Host.Command, m.ListenAddr
	}
	config := m.cluster.config
	args := slices.Clone(config.Subcommand)
	if args == nil && !config.Etcd {
		args = []string{"serve"}
	}
	if m.joined {
		args = append(args, "--initial-cluster-state=existing")
	}
	cmd := command(m.Binary, slices.Concat(args, []string{
		"--name=" + m.Name,
		"--data-dir=" + m.DataDir,
		"--listen-client-urls=http://" + m.ListenAddr,
		"--advertise-client-urls=http://" + advertised,
		"--listen-peer-urls=http://" + m.peerListenAddr,
		"--initial-advertise-peer-urls=http://" + m.PeerAddr,
		"--initial-cluster=" + m.cluster.initialCluster(),
	}, config.Flags)...)
	cmd.Env = append(Environ(), config.Env...)
	return cmd
}

// Environ is os.Environ without the settings that would point a child at the
// user's own cluster or data.
func Environ() []string {
	return slices.DeleteFunc(os.Environ(), func(setting string) bool {
		return strings.HasPrefix(setting, "ETCD") || strings.HasPrefix(setting, "MUSTER_")
	})
}

// Restart starts the member on its old directory and ports, killing it first if
// need be. It does not wait for the member to serve.
func (m *Member) Restart() error {
	m.Kill()
	cmd := m.Command()
	if err := m.attachDisk(cmd); err != nil {
		return err
	}
	if prepare := m.cluster.config.Prepare; prepare != nil {
		if err := prepare(m, cmd); err != nil {
			return err
		}
	}
	process, err := startProcess(cmd, m.LogPath, m.LogPath, m.cluster.config.Direct)
	if disk := m.disk.Load(); disk != nil {
		disk.Started()
	}
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.process, m.exitExpected, m.paused = process, false, false
	return nil
}

// Kill sends SIGKILL and waits until the process is gone.
func (m *Member) Kill() {
	if process := m.signalToExit(syscall.SIGKILL); process != nil {
		<-process.done
	}
}

// Terminate sends SIGTERM and waits for a clean exit.
func (m *Member) Terminate(ctx context.Context) error {
	status, err := m.signalToExit(syscall.SIGTERM).Wait(ctx)
	// etcd shuts down, and then lets the signal kill it.
	if clean := status == 0 || m.cluster.config.Etcd && status == 128+int(syscall.SIGTERM); err == nil && !clean {
		err = fmt.Errorf("%s answered SIGTERM with exit status %d:\n%s", m, status, m.LogTail())
	}
	return err
}

func (m *Member) signalToExit(signal syscall.Signal) *Process {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.crashed = errors.Join(m.crashed, m.crashLocked())
	m.exitExpected = true
	if m.process != nil {
		m.process.signalAll(signal)
	}
	return m.process
}

// Pause freezes the process. Its connections stay open.
func (m *Member) Pause() { m.setPaused(true, syscall.SIGSTOP) }

// Resume undoes Pause.
func (m *Member) Resume() { m.setPaused(false, syscall.SIGCONT) }

func (m *Member) setPaused(paused bool, signal syscall.Signal) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.paused = paused
	m.process.signalAll(signal)
}

// Process returns the member's latest process.
func (m *Member) Process() *Process {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.process
}

// Running reports whether the member has a process, paused or not.
func (m *Member) Running() bool {
	process := m.Process()
	return process != nil && !process.Exited()
}

// expectedToServe reports whether the member has been neither stopped nor paused since it last started.
func (m *Member) expectedToServe() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return !m.exitExpected && !m.paused
}

// Log returns what all the member's processes have printed.
func (m *Member) Log() string { return readText(m.LogPath) }

// LogTail returns the last lines of Log.
func (m *Member) LogTail() string { return Tail(m.Log()) }

// Tail shortens output to the part most likely to explain a failure: its last
// lines, or the first lines of a Go panic.
func Tail(output string) string {
	const maxLines = 60
	lines := slices.Collect(strings.Lines(output))
	start := slices.IndexFunc(lines, func(line string) bool {
		return strings.HasPrefix(line, "panic: ") || strings.HasPrefix(line, "fatal error: ")
	})
	if start < 0 {
		start = max(len(lines)-maxLines, 0)
	}
	return strings.Join(lines[start:min(start+maxLines, len(lines))], "")
}

func (m *Member) crashes() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return errors.Join(m.crashed, m.crashLocked())
}

func (m *Member) crashLocked() error {
	if m.process == nil || m.exitExpected || !m.process.Exited() {
		return nil
	}
	return fmt.Errorf("%s ended by itself (%s):\n%s", m, m.process.cmd.ProcessState, m.LogTail())
}
