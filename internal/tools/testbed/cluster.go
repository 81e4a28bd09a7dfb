// Package testbed runs clusters of real member processes and injects faults. It is the one local cluster
// of "muster dev", "muster chaos", the tests and the benchmarks.
//
// On loopback every link passes through a relay, which needs no privilege:
//
//	client --> relay --> member <-- relay <-- each other member
//
// Members can also run on the hosts of a Network, where they reach each other
// directly and the fault is Host.Unplug.
package testbed

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/muster/muster/internal/util/lists"
)

// Config describes a cluster.
type Config struct {
	// Binary is run with Subcommand, by default "serve", and etcd's flags.
	Binary     string
	Subcommand []string
	// Etcd says that Binary is etcd itself, which takes no subcommand and has no native API.
	Etcd bool
	// Direct leaves out the relays, which a benchmark must not measure. Links and disks then have no faults,
	// and the members compete for the CPU with their load, in the caller's session.
	Direct bool
	// Dir holds the members' data and logs.
	Dir string
	// Size is the number of members on loopback.
	Size int
	// Hosts, in place of Size, puts one member on each, at ports 2379 and 2380.
	Hosts []*Host
	// Flags and Env are added to every member's own.
	Flags, Env []string
	// Addrs, if set, are the client and then the peer address of each member in turn, in place of free ports.
	Addrs []string
	// Prepare, if set, adjusts a member's command before each start.
	Prepare func(*Member, *exec.Cmd) error
}

// Cluster is a set of members.
type Cluster struct {
	// Members are named m1, m2 and so on.
	Members []*Member

	config Config
	// named counts the members that there have been.
	named int
}

// New returns a cluster whose members have addresses but are not started. The caller closes it.
func New(config Config) (*Cluster, error) {
	hosts := config.Hosts
	if len(hosts) == 0 {
		hosts = make([]*Host, config.Size)
	}
	if len(hosts) == 0 {
		return nil, errors.New("a cluster needs at least one member")
	}
	c := &Cluster{config: config}
	for _, host := range hosts {
		if _, err := c.newMember(host); err != nil {
			c.Close()
			return nil, err
		}
	}
	return c, nil
}

// Start starts a cluster and waits until it is healthy.
func Start(ctx context.Context, config Config) (*Cluster, error) {
	c, err := New(config)
	if err != nil {
		return nil, err
	}
	if err = c.Restart(); err == nil {
		err = c.WaitHealthy(ctx)
	}
	if err != nil {
		c.Close()
		return nil, fmt.Errorf("the cluster did not start: %w", err)
	}
	return c, nil
}

func (c *Cluster) newMember(host *Host) (*Member, error) {
	c.named++
	name := fmt.Sprintf("m%d", c.named)
	m := &Member{
		Name:    name,
		DataDir: filepath.Join(c.config.Dir, name),
		LogPath: filepath.Join(c.config.Dir, name+".log"),
		Host:    host,
		Binary:  c.config.Binary,
		cluster: c,
	}
	c.Members = append(c.Members, m)
	return m, m.wire()
}

func (c *Cluster) initialCluster() string {
	return strings.Join(lists.Map(c.Members, func(m *Member) string { return m.Name + "=http://" + m.PeerAddr }), ",")
}

// Close kills the members and frees their ports. It leaves their files.
func (c *Cluster) Close() {
	c.KillAll()
	for _, m := range c.Members {
		m.unwire()
	}
}

// Endpoints returns every member's Endpoint.
func (c *Cluster) Endpoints() []string {
	return lists.Map(c.Members, func(m *Member) string { return m.Endpoint })
}

// HostEndpoints returns every member's ListenAddr, for commands on a Network's hosts.
func (c *Cluster) HostEndpoints() []string {
	return lists.Map(c.Members, func(m *Member) string { return m.ListenAddr })
}

// Others returns the members that are not among those given.
func (c *Cluster) Others(members ...*Member) []*Member {
	return slices.DeleteFunc(slices.Clone(c.Members), func(m *Member) bool { return slices.Contains(members, m) })
}

// KillAll is a power cut: every member is signalled before any is waited for.
func (c *Cluster) KillAll() { killTogether(c.Members) }

func killTogether(members []*Member) {
	for _, m := range members {
		m.signalToExit(syscall.SIGKILL)
	}
	for _, m := range members {
		m.Kill()
	}
}

// Restart starts the members that are down, without waiting for them to serve.
func (c *Cluster) Restart() error {
	for _, m := range c.Members {
		if !m.Running() {
			if err := m.Restart(); err != nil {
				return err
			}
		}
	}
	return nil
}

// Crashes reports every member process that ended without being told to.
func (c *Cluster) Crashes() error {
	return errors.Join(lists.Map(c.Members, (*Member).crashes)...)
}
