package testbed

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

const (
	subnet     = "10.77.0."
	bridgeIP   = subnet + "254"
	maxHosts   = 250
	localhosts = "127.0.0.1 localhost\n::1 localhost\n"
)

// Network is a set of hosts on one switch, with no route to anywhere else. It
// needs Linux, the privilege to make namespaces, and ip, nsenter and mount.
//
// Its namespaces have no names to collide or leak: each lasts as long as the
// child that holds it, and nothing in the caller's own namespaces is changed.
type Network struct {
	// Hosts are in the order of their names.
	Hosts  []*Host
	bridge *namespace
}

// Host is a machine with its own address (on eth0), host name and /etc/hosts.
// It shares all other files with the caller.
type Host struct {
	Name, IP string

	*namespace
	bridge    *namespace
	port      string // the bridge's end of its cable
	hostsFile string
}

// NewNetwork makes a host for each name, keeping its files in dir. Every host's
// /etc/hosts starts out listing them all.
func NewNetwork(dir string, names ...string) (_ *Network, err error) {
	if len(names) > maxHosts {
		return nil, fmt.Errorf("a network has at most %d hosts, not %d", maxHosts, len(names))
	}
	n := &Network{}
	if n.bridge, err = newNamespace(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			n.Close()
		}
	}()
	if err := n.bridge.ip("link add br0 type bridge", "addr add "+bridgeIP+"/24 dev br0",
		"link set br0 up"); err != nil {
		return nil, err
	}
	var directory strings.Builder
	for i, name := range names {
		host := &Host{
			Name:      name,
			IP:        subnet + strconv.Itoa(i+1),
			bridge:    n.bridge,
			port:      "port" + strconv.Itoa(i),
			hostsFile: filepath.Join(dir, name+".hosts"),
		}
		if host.namespace, err = newNamespace(); err != nil {
			return nil, err
		}
		n.Hosts = append(n.Hosts, host)
		fmt.Fprintln(&directory, host.IP, name)
	}
	for _, host := range n.Hosts {
		if err := host.setUp(directory.String()); err != nil {
			return nil, fmt.Errorf("set up host %s: %w", host.Name, err)
		}
	}
	return n, nil
}

// Close takes the network down. Processes started on its hosts are their
// starter's to end.
func (n *Network) Close() {
	for _, host := range n.Hosts {
		host.holder.Kill()
	}
	n.bridge.holder.Kill()
}

func (h *Host) setUp(directory string) error {
	if err := h.SetEtcHosts(directory); err != nil {
		return err
	}
	if err := h.bridge.ip(
		fmt.Sprintf("link add %s type veth peer name eth0 netns %d", h.port, h.holder.PID()),
		"link set "+h.port+" master br0 up",
	); err != nil {
		return err
	}
	if err := h.ip("link set lo up", "addr add "+h.IP+"/24 dev eth0", "link set eth0 up"); err != nil {
		return err
	}
	if err := run(h.Command("mount", "--no-mtab", "--bind", h.hostsFile, "/etc/hosts")); err != nil {
		return err
	}
	return run(h.Command("hostname", h.Name))
}

// SetEtcHosts replaces all but the localhost lines of the host's /etc/hosts.
func (h *Host) SetEtcHosts(lines string) error {
	return os.WriteFile(h.hostsFile, []byte(localhosts+lines), 0o600)
}

// Unplug cuts the host off at the switch. No connection closes, and the host
// does not even see its link go down.
func (h *Host) Unplug() error { return h.bridge.ip("link set " + h.port + " nomaster") }

// Plug undoes Unplug.
func (h *Host) Plug() error { return h.bridge.ip("link set " + h.port + " master br0") }

// namespace is a set of network, host name and mount namespaces.
type namespace struct{ holder *Process }

func newNamespace() (*namespace, error) {
	cmd := exec.Command("sleep", "infinity")
	if err := unshare(cmd); err != nil {
		return nil, err
	}
	holder, err := StartProcess(cmd, os.DevNull, os.DevNull)
	if err != nil {
		return nil, fmt.Errorf("make a network namespace: %w", err)
	}
	return &namespace{holder}, nil
}

// Command is exec.Command for a program that is to run on the host. The process
// started is the program itself, so signals reach it.
func (ns *namespace) Command(program string, args ...string) *exec.Cmd {
	// Entering a mount namespace resets the working directory, so env restores it.
	const enter = `exec nsenter --target "$0" --net --uts --mount -- env --chdir="$PWD" -- "$@"`
	cmd := exec.Command("sh", append([]string{"-c", enter, strconv.Itoa(ns.holder.PID()), program}, args...)...)
	if ns.holder.Exited() {
		cmd.Err = net.ErrClosed // The holder's id may be another process's by now.
	}
	return cmd
}

// Dial opens a TCP connection from the host to an IP address and port.
func (ns *namespace) Dial(ctx context.Context, addr string) (conn net.Conn, err error) {
	if ns.holder.Exited() {
		return nil, net.ErrClosed
	}
	if failure := inNetworkOf(ns.holder.PID(), func() { conn, err = dialTCP(ctx, addr) }); failure != nil {
		return nil, failure
	}
	return conn, err
}

func (ns *namespace) ip(commands ...string) error {
	cmd := ns.Command("ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	return run(cmd)
}

func dialTCP(ctx context.Context, addr string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", addr)
}

func run(cmd *exec.Cmd) error {
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", cmd, err, output)
	}
	return nil
}
