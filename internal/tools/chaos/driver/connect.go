package driver

import (
	"context"
	"io"
	"net"
	"slices"
	"sync"

	"github.com/muster/muster/client"
)

// Hosts is how many training hosts are simulated. Each has a client and, against muster, a proxy.
const Hosts = 2

type Dial = func(ctx context.Context, network, address string) (net.Conn, error)

type Cluster struct {
	// Names and Endpoints describe the members, in one order.
	Names, Endpoints []string
	Proxies          []Proxy
	// Etcd is set if the members are etcd servers, which have no native protocol.
	Etcd bool
	Dial Dial
}

// Proxy is a muster proxy that serves Namespace.
type Proxy struct{ Name, RPCAddr, TorchAddr string }

type Clients []Client

// EndpointsOf returns the endpoints in the order in which a host lists them. Each host starts at another member.
func (c Cluster) EndpointsOf(host int) []string {
	return slices.Concat(c.Endpoints[host:], c.Endpoints[:host])
}

func (c Cluster) protocols() []Protocol {
	if c.Etcd {
		return []Protocol{Etcd}
	}
	return []Protocol{Native, Etcd}
}

// ConnectOne returns one client of the whole cluster.
func (c Cluster) ConnectOne() (Clients, error) {
	return c.open(nil, Client{Protocol: c.protocols()[0], Route: "to any member"}, c.Endpoints...)
}

// ConnectAll returns clients for every protocol and route. The caller must close them, even after an error.
func (c Cluster) ConnectAll() (clients Clients, err error) {
	add := func(way Client, endpoints ...string) {
		if err == nil {
			clients, err = c.open(clients, way, endpoints...)
		}
	}
	for host := range Hosts {
		add(Client{Protocol: c.protocols()[0], Route: "to any member"}, c.EndpointsOf(host)...)
	}
	for i, proxy := range c.Proxies {
		add(Client{Protocol: TCPStore, Route: "through " + proxy.Name}, proxy.TorchAddr)
		add(Client{Protocol: Etcd, Route: "through " + proxy.Name}, proxy.RPCAddr)
		if i == 0 {
			add(Client{Protocol: Etcd, Route: "through " + proxy.Name, LongTimeout: true}, proxy.RPCAddr)
		}
	}
	if !c.Etcd {
		add(Client{Protocol: Etcd, Route: "to any member"}, c.Endpoints...)
	}
	for i, name := range c.Names {
		for _, protocol := range c.protocols() {
			add(Client{Protocol: protocol, Route: "to " + name, Tied: true}, c.Endpoints[i])
		}
		add(Client{Protocol: Etcd, Route: "to " + name, Tied: true, LongTimeout: true}, c.Endpoints[i])
	}
	add(Client{Protocol: Etcd, Route: "to each member in turn", LongTimeout: true}, c.Endpoints...)
	return clients, err
}

func (c Cluster) open(clients Clients, way Client, endpoints ...string) (_ Clients, err error) {
	switch {
	case way.Protocol == Native:
		way.Store, err = client.New(client.Config{Endpoints: endpoints, FixedEndpoints: way.Tied, Dial: c.Dial})
	case way.Protocol == TCPStore:
		way.Store = DialTCPStore(c.Dial, endpoints[0])
	case way.LongTimeout:
		way.Store, err = DialClientv3(c.Dial, endpoints...)
	default:
		way.Store, err = DialEtcd(c.Dial, endpoints...)
	}
	if err != nil {
		return clients, err
	}
	return append(clients, way), nil
}

// Close closes the clients concurrently, since a native client takes a moment to give up on a dead cluster.
func (clients Clients) Close() {
	var closing sync.WaitGroup
	for _, c := range clients {
		closing.Go(func() { _ = c.Store.(io.Closer).Close() })
	}
	closing.Wait()
}
