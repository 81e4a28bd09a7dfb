package chaos

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/testbed"
)

// hosts is how many training hosts are played, each with a client and a proxy.
const hosts = 2

var (
	servingTorch = regexp.MustCompile(`serving TCPStore: address=(\S+)`)
	servingRPC   = regexp.MustCompile(`serving gRPC: address=(\S+)`)
)

// clients is every way into the cluster that a run uses.
type clients struct {
	all     []driver.Client
	closers []io.Closer
	proxies []*testbed.Process
}

// connect returns clients to be closed, even with an error.
func (r *run) connect(ctx context.Context) (*clients, error) {
	c, endpoints := &clients{}, r.cluster.Endpoints()
	protocols := []driver.Protocol{driver.Native, driver.Etcd}
	if r.Etcd {
		protocols = protocols[1:]
	}
	if r.Command != nil {
		return c, c.add(driver.Client{Protocol: protocols[0], Route: "to any member"}, endpoints...)
	}
	var err error
	for host := range hosts {
		// Each host starts at another member.
		turned := slices.Concat(endpoints[host:], endpoints[:host])
		err = errors.Join(err, c.add(driver.Client{Protocol: protocols[0], Route: "to any member"}, turned...))
		if !r.Etcd {
			err = errors.Join(err, c.addProxy(ctx, r.Config, turned))
		}
	}
	if !r.Etcd {
		err = errors.Join(err, c.add(driver.Client{Protocol: driver.Etcd, Route: "to any member"}, endpoints...))
	}
	for _, m := range r.cluster.Members {
		for _, protocol := range protocols {
			err = errors.Join(err, c.add(driver.Client{Protocol: protocol, Route: "to " + m.Name, Tied: true}, m.Endpoint))
		}
		err = errors.Join(err, c.add(driver.Client{Protocol: driver.Etcd, Route: "to " + m.Name, Tied: true, Patient: true}, m.Endpoint))
	}
	err = errors.Join(err, c.add(driver.Client{Protocol: driver.Etcd, Route: "to each member in turn", Patient: true}, endpoints...))
	return c, err
}

func (c *clients) add(way driver.Client, endpoints ...string) (err error) {
	var store interface {
		driver.Store
		io.Closer
	}
	switch way.Protocol {
	case driver.Native:
		store, err = client.New(client.Config{Endpoints: endpoints, FixedEndpoints: way.Tied})
	case driver.Etcd:
		dial := driver.DialEtcd
		if way.Patient {
			dial = driver.DialClientv3
		}
		store, err = dial(endpoints...)
	case driver.TCPStore:
		store = driver.DialTCPStore(endpoints[0])
	}
	if err != nil {
		return err
	}
	way.Store = store
	c.all, c.closers = append(c.all, way), append(c.closers, store)
	return nil
}

func (c *clients) addProxy(ctx context.Context, config Config, endpoints []string) error {
	name := fmt.Sprint("proxy", len(c.proxies)+1)
	cmd := exec.Command(config.Binary, "proxy", "--endpoints="+strings.Join(endpoints, ","),
		"--listen=127.0.0.1:0", "--torch=127.0.0.1:0", "--namespace="+driver.Namespace)
	cmd.Env = testbed.Environ()
	log := filepath.Join(config.Dir, name+".log")
	proxy, err := testbed.StartProcess(cmd, log, log)
	if err != nil {
		return err
	}
	c.proxies = append(c.proxies, proxy)
	torch, torchErr := proxy.WaitLine(ctx, servingTorch)
	rpc, rpcErr := proxy.WaitLine(ctx, servingRPC)
	if err := errors.Join(torchErr, rpcErr); err != nil {
		return fmt.Errorf("%w\n%s", err, testbed.Tail(proxy.Output()))
	}
	err = errors.Join(
		c.add(driver.Client{Protocol: driver.TCPStore, Route: "through " + name}, torch[1]),
		c.add(driver.Client{Protocol: driver.Etcd, Route: "through " + name}, rpc[1]),
	)
	if len(c.proxies) > 1 {
		return err
	}
	return errors.Join(err, c.add(driver.Client{Protocol: driver.Etcd, Route: "through " + name, Patient: true}, rpc[1]))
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
	var closing sync.WaitGroup // A native client takes a moment to miss a dead cluster.
	for _, closer := range c.closers {
		closing.Go(func() { _ = closer.Close() })
	}
	closing.Wait()
	for _, proxy := range c.proxies {
		proxy.Kill()
	}
}
