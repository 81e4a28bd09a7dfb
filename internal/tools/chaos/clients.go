package chaos

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/lists"
)

// connect returns every way into the cluster that a run uses. The caller must close them, even after an error.
func (r *run) connect(ctx context.Context) (driver.Clients, error) {
	cluster := driver.Cluster{Endpoints: r.cluster.Endpoints(), Etcd: r.Etcd, Dial: new(net.Dialer).DialContext}
	cluster.Names = lists.Map(r.cluster.Members, (*testbed.Member).String)
	if r.Command != nil {
		return cluster.ConnectOne()
	}
	for host := 0; host < driver.Hosts && !r.Etcd; host++ {
		proxy, err := r.startHelper(fmt.Sprint("proxy", host+1), nil, "proxy", "--namespace="+driver.Namespace,
			"--endpoints="+strings.Join(cluster.EndpointsOf(host), ","), "--listen=127.0.0.1:0", "--torch=127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		torch, torchErr := proxy.await(ctx, `serving TCPStore: address=(\S+)`)
		rpc, rpcErr := proxy.await(ctx, `serving gRPC: address=(\S+)`)
		if err := cmp.Or(torchErr, rpcErr); err != nil {
			return nil, err
		}
		cluster.Proxies = append(cluster.Proxies, driver.Proxy{Name: proxy.name, RPCAddr: rpc, TorchAddr: torch})
	}
	return cluster.ConnectAll()
}
