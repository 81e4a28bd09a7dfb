package membership

import (
	"context"
	"fmt"
	"net"
	"net/netip"

	"github.com/muster/muster/internal/util/machine"
	pb "github.com/muster/muster/proto/muster/v1"
)

var loopback = netip.MustParseAddr("127.0.0.1")

// locate chooses the node's address, and finds its interface.
func (n *Node) locate(ctx context.Context) (err error) {
	switch {
	case n.cfg.Address.IsValid():
	case n.cfg.MaxNodes == 1:
		n.cfg.Address = loopback
	default:
		if n.cfg.Address, err = n.cfg.Client.LocalAddr(ctx); err != nil {
			return err
		}
	}
	n.cfg.Address = n.cfg.Address.Unmap()
	n.iface, _, err = machine.InterfaceWith(n.cfg.Address)
	return err
}

// listen opens the port that the node offers. Each round has its own, so that
// a process left over from one round cannot reach the store of the next.
func (n *Node) listen(ctx context.Context) (err error) {
	if n.listener == nil {
		host := n.cfg.Address.String()
		switch {
		case n.cfg.LocalStore:
			host = loopback.String()
		case n.iface == "":
			host = ""
		}
		if n.listener, err = new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(host, "0")); err != nil {
			return fmt.Errorf("open a port for the ranks' store: %w", err)
		}
	}
	n.offer = &pb.NodeOffer{
		Host:    n.cfg.Host,
		Address: n.cfg.Address.String(),
		Port:    uint32(n.listener.Addr().(*net.TCPAddr).Port),
		Ranks:   uint32(n.cfg.Ranks),
	}
	if n.cfg.NodeRank != nil {
		n.offer.NodeRank = new(uint32(*n.cfg.NodeRank))
	}
	return nil
}

func (n *Node) closeListener() {
	if n.listener != nil {
		_ = n.listener.Close()
		n.listener = nil
	}
}
