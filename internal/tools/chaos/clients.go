package chaos

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/testbed"
)

var (
	servingTorch = regexp.MustCompile(`serving TCPStore: address=(\S+)`)
	servingRPC   = regexp.MustCompile(`serving gRPC: address=(\S+)`)
)

// clients is every way into the cluster that a run uses.
type clients struct {
	all     driver.Clients
	proxies []*testbed.Process
}

// connect returns clients to be closed, even with an error.
func (r *run) connect(ctx context.Context) (c *clients, err error) {
	c = &clients{}
	cluster := driver.Cluster{Endpoints: r.cluster.Endpoints(), Etcd: r.Etcd, Dial: new(net.Dialer).DialContext}
	for _, m := range r.cluster.Members {
		cluster.Names = append(cluster.Names, m.Name)
	}
	if r.Command != nil {
		c.all, err = cluster.ConnectOne()
		return c, err
	}
	for host := 0; host < driver.Hosts && !r.Etcd; host++ {
		proxy, err := c.startProxy(ctx, r.Config, cluster.EndpointsOf(host))
		if err != nil {
			return c, err
		}
		cluster.Proxies = append(cluster.Proxies, proxy)
	}
	c.all, err = cluster.ConnectAll()
	return c, err
}

func (c *clients) startProxy(ctx context.Context, config Config, endpoints []string) (driver.Proxy, error) {
	name := fmt.Sprint("proxy", len(c.proxies)+1)
	cmd := exec.Command(config.Binary, "proxy", "--endpoints="+strings.Join(endpoints, ","),
		"--listen=127.0.0.1:0", "--torch=127.0.0.1:0", "--namespace="+driver.Namespace)
	cmd.Env = testbed.Environ()
	log := filepath.Join(config.Dir, name+".log")
	proxy, err := testbed.StartProcess(cmd, log, log)
	if err != nil {
		return driver.Proxy{}, err
	}
	c.proxies = append(c.proxies, proxy)
	torch, torchErr := proxy.WaitLine(ctx, servingTorch)
	rpc, rpcErr := proxy.WaitLine(ctx, servingRPC)
	if err := errors.Join(torchErr, rpcErr); err != nil {
		return driver.Proxy{}, fmt.Errorf("%w\n%s", err, testbed.Tail(proxy.Output()))
	}
	return driver.Proxy{Name: name, RPCAddr: rpc[1], TorchAddr: torch[1]}, nil
}

func (c *clients) crashes() (err error) {
	for _, proxy := range c.proxies {
		if proxy.Exited() {
			err = errors.Join(err, fmt.Errorf("a proxy ended by itself:\n%s", testbed.Tail(proxy.Output())))
		}
	}
	return err
}

func (c *clients) close() {
	c.all.Close()
	for _, proxy := range c.proxies {
		proxy.Kill()
	}
}
