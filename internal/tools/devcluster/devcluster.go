// Package devcluster runs the members of "muster dev". Each is a process of its
// own, so that its user can kill one and see what follows.
package devcluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/util/origin"
	"github.com/muster/muster/internal/util/wake"
)

const (
	size = 3
	// MaxFirstPort leaves room for the whole row.
	MaxFirstPort = 1<<16 - 2*size
	// restartDelay leaves time to look at a cluster that is a member short.
	restartDelay = 5 * time.Second
	// stopTime is how long a member has to stop before it is killed.
	stopTime = 5 * time.Second
)

// Config describes a cluster.
type Config struct {
	// Command takes the flags of "muster serve", and runs a member on InheritedSockets until
	// its standard input closes. So no member outlives this process, however that ends.
	Command []string
	// Dir is where the members' data directories go.
	Dir string
	// FirstPort begins a row of ports, two for each member. 0 takes any free ones.
	FirstPort int
	// Log takes the members' logs.
	Log io.Writer
	// Notef tells the user of deaths and elections.
	Notef func(format string, args ...any)
}

// Cluster is three members on loopback.
type Cluster struct {
	config  Config
	members []*member
}

type member struct {
	name, clientAddr, peerAddr string
	sockets                    []*os.File   // the client port and the peer port
	pid                        atomic.Int64 // 0 while it is down
}

// New opens the members' ports, and fails if one is taken. Close gives them up.
func New(ctx context.Context, config Config) (*Cluster, error) {
	addrs := slices.Repeat([]string{"127.0.0.1:0"}, 2*size)
	if config.FirstPort != 0 {
		for i := range addrs {
			addrs[i] = net.JoinHostPort("127.0.0.1", strconv.Itoa(config.FirstPort+i))
		}
	}
	listeners, err := clientport.Listen(ctx, "a member", addrs...)
	if err != nil {
		return nil, err
	}
	defer clientport.CloseAll(listeners) // their copies stay open
	c := &Cluster{config: config}
	for pair := range slices.Chunk(listeners, 2) {
		m := &member{name: fmt.Sprintf("m%d", len(c.members)+1), clientAddr: pair[0].Addr().String(), peerAddr: pair[1].Addr().String()}
		c.members = append(c.members, m)
		for _, listener := range pair {
			socket, err := listener.(*net.TCPListener).File()
			if err != nil {
				c.Close()
				return nil, err
			}
			m.sockets = append(m.sockets, socket)
		}
	}
	return c, nil
}

// Close gives up the ports.
func (c *Cluster) Close() {
	for _, m := range c.members {
		for _, socket := range m.sockets {
			_ = socket.Close()
		}
	}
}

// Endpoints returns the members' client addresses.
func (c *Cluster) Endpoints() (endpoints []string) {
	for _, m := range c.members {
		endpoints = append(endpoints, m.clientAddr)
	}
	return endpoints
}

// Run runs the members until ctx ends or one of them fails. One that is stopped
// or killed is started again.
func (c *Cluster) Run(ctx context.Context) error {
	running, ctx := errgroup.WithContext(ctx)
	for _, m := range c.members {
		running.Go(func() error { return c.keepRunning(ctx, m) })
	}
	return running.Wait()
}

func (c *Cluster) keepRunning(ctx context.Context, m *member) error {
	for {
		err := c.runOnce(ctx, m)
		if ctx.Err() != nil {
			return nil
		}
		exit, ended := errors.AsType[*exec.ExitError](err)
		if signalled := ended && !exit.Exited(); err != nil && !signalled {
			return fmt.Errorf("member %s: %w", m.name, err)
		}
		c.config.Notef("%s is down, and starts again in %v", m.name, restartDelay)
		stopHangingUp := hangUpOnCallers(m.sockets)
		again := wake.After(ctx, restartDelay)
		if stopHangingUp(); !again {
			return nil
		}
	}
}

func (c *Cluster) runOnce(ctx context.Context, m *member) error {
	var peers []string
	for _, peer := range c.members {
		peers = append(peers, peer.name+"=http://"+peer.peerAddr)
	}
	cmd := exec.CommandContext(ctx, c.config.Command[0], slices.Concat(c.config.Command[1:], []string{
		"--name", m.name, "--data-dir", filepath.Join(c.config.Dir, m.name),
		"--owner-only=" + strconv.FormatBool(origin.CanCheckUsers() == nil),
		"--listen-client-urls", "http://" + m.clientAddr, "--initial-cluster", strings.Join(peers, ","),
	})...)
	// ETCD_* variables are meant for the user's own members.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(setting string) bool { return strings.HasPrefix(setting, "ETCD_") })
	// Ctrl-C must not reach the members, which the agent needs while it stops its jobs.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.ExtraFiles = m.sockets
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	cmd.Stderr, cmd.Cancel, cmd.WaitDelay = c.config.Log, stdin.Close, stopTime
	if err := cmd.Start(); err != nil {
		return err
	}
	m.pid.Store(int64(cmd.Process.Pid))
	defer m.pid.Store(0)
	return cmd.Wait()
}
