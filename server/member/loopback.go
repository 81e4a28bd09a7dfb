package member

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"sync"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/server"
)

// Loopback opens the sockets of a whole cluster on this machine, and returns its
// members' configurations: m1, m2 and so on, on free ports, with their data below dir.
func Loopback(ctx context.Context, size int, dir string) ([]Config, error) {
	sockets, err := clientport.Listen(ctx, "a member", slices.Repeat([]string{"127.0.0.1:0"}, 2*size)...)
	if err != nil {
		return nil, err
	}
	configs, peers := make([]Config, size), make([]server.Peer, size)
	for i := range configs {
		name, clientSocket, peerSocket := fmt.Sprintf("m%d", i+1), sockets[2*i], sockets[2*i+1]
		peers[i] = server.Peer{Name: name, URLs: URLs([]string{peerSocket.Addr().String()})}
		configs[i] = Config{
			Server: server.Config{
				Name:           name,
				DataDir:        filepath.Join(dir, name),
				InitialCluster: peers,
				PeerListeners:  []net.Listener{peerSocket},
			},
			ClientListeners: []net.Listener{clientSocket},
		}
	}
	return configs, nil
}

// StartAll starts every member, or none.
func StartAll(ctx context.Context, configs []Config) ([]*Member, error) {
	members, errs := make([]*Member, len(configs)), make([]error, len(configs))
	var starting sync.WaitGroup
	for i, cfg := range configs {
		starting.Go(func() { members[i], errs[i] = Start(ctx, cfg) })
	}
	starting.Wait()
	if err := errors.Join(errs...); err != nil {
		return nil, errors.Join(err, CloseAll(members))
	}
	return members, nil
}

// CloseAll closes members side by side, skipping nil ones.
func CloseAll(members []*Member) error {
	errs := make([]error, len(members))
	var closing sync.WaitGroup
	for i, m := range members {
		if m != nil {
			closing.Go(func() { errs[i] = m.Close() })
		}
	}
	closing.Wait()
	return errors.Join(errs...)
}
