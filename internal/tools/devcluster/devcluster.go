// Package devcluster runs the members of "muster dev" on a testbed.Cluster. It adds fixed ports, restarts a member
// that its user has killed, and announces the leader.
package devcluster

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/origin"
	"github.com/muster/muster/internal/util/wake"
)

const (
	size = 3
	// MaxFirstPort leaves room for all six ports.
	MaxFirstPort = 1<<16 - 2*size
	// restartDelay leaves the user time to look at a cluster that is missing a member.
	restartDelay = 5 * time.Second
)

// Config describes a cluster.
type Config struct {
	// Command takes the flags of "muster serve", and runs a member on InheritedSockets until its standard input
	// closes. That way no member outlives this process, on any operating system.
	Command []string
	// Dir is where the members' data directories go.
	Dir string
	// FirstPort is the first of consecutive ports, two for each member. 0 takes any free ones.
	FirstPort int
	// Log receives the members' logs.
	Log io.Writer
	// Notef tells the user when a member stops or is elected.
	Notef func(format string, args ...any)
}

// Cluster is three members on loopback.
type Cluster struct {
	*testbed.Cluster
	notef func(format string, args ...any)
	// sockets are the listening sockets, by address.
	sockets map[string]*os.File
}

// New opens the members' ports, and fails if one is taken. It starts no member. The caller closes the cluster.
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
	c := &Cluster{notef: config.Notef, sockets: map[string]*os.File{}}
	for i, listener := range listeners {
		addrs[i] = listener.Addr().String()
		if c.sockets[addrs[i]], err = listener.(*net.TCPListener).File(); err != nil {
			return nil, err
		}
	}
	c.Cluster, err = testbed.New(testbed.Config{
		Binary: config.Command[0], Subcommand: config.Command[1:],
		Dir: config.Dir, Size: size, Direct: true, Addrs: addrs,
		Flags: []string{"--owner-only=" + strconv.FormatBool(origin.CanCheckUsers() == nil)},
		Prepare: func(m *testbed.Member, cmd *exec.Cmd) error {
			cmd.Stderr = config.Log
			cmd.ExtraFiles = c.socketsOf(m)
			// Ctrl-C must not reach the members, which the agent needs while it stops its jobs.
			cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
			_, err := cmd.StdinPipe() // cmd keeps it open until the member exits
			return err
		},
	})
	return c, err
}

func (c *Cluster) socketsOf(m *testbed.Member) []*os.File {
	return []*os.File{c.sockets[m.ListenAddr], c.sockets[m.PeerAddr]}
}

// Close kills the members and frees their ports.
func (c *Cluster) Close() {
	c.Cluster.Close()
	for _, socket := range c.sockets {
		_ = socket.Close()
	}
}

// Run starts the members, and restarts any that is stopped or killed, until ctx ends or a member fails.
func (c *Cluster) Run(ctx context.Context) error {
	running, ctx := errgroup.WithContext(ctx)
	for _, m := range c.Members {
		running.Go(func() error { return c.keepRunning(ctx, m) })
	}
	return running.Wait()
}

func (c *Cluster) keepRunning(ctx context.Context, m *testbed.Member) error {
	const killedBySignal = 128
	for ctx.Err() == nil {
		if err := m.Restart(); err != nil {
			return err
		}
		status, err := m.ExpectExit().Wait(ctx) // its user may kill it
		if err != nil {
			break // ctx has ended
		}
		if 0 < status && status < killedBySignal {
			return fmt.Errorf("member %s: exit status %d", m, status)
		}
		c.notef("%s is down, and starts again in %v", m, restartDelay)
		stopRefusing := refuseConnections(c.socketsOf(m))
		wake.After(ctx, restartDelay)
		stopRefusing()
	}
	return nil
}
