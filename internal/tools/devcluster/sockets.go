package devcluster

import (
	"fmt"
	"net"
	"os"
	"sync"
)

// The cluster keeps each member's sockets open through its restarts. Otherwise
// another user could take the port of a member that is down, and give the agent a job.

// firstSocketFD is where os/exec puts the first of ExtraFiles.
const firstSocketFD = 3

// InheritedSockets returns the sockets that a Cluster has given this process.
func InheritedSockets() (clients, peers net.Listener, err error) {
	inherit := func(fd uintptr) (net.Listener, error) {
		file := os.NewFile(fd, "socket")
		defer file.Close()
		return net.FileListener(file)
	}
	if clients, err = inherit(firstSocketFD); err == nil {
		peers, err = inherit(firstSocketFD + 1)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("only 'muster dev' can start this command, which inherits its sockets: %w", err)
	}
	return clients, peers, nil
}

// refuseConnections closes each new connection until stop is called, so that nobody waits for a member that is down.
func refuseConnections(sockets []*os.File) (stop func()) {
	var listeners []net.Listener
	var accepting sync.WaitGroup
	for _, socket := range sockets {
		listener, err := net.FileListener(socket)
		if err != nil {
			continue // connections then wait until the member is back
		}
		listeners = append(listeners, listener)
		accepting.Go(func() {
			for {
				conn, err := listener.Accept()
				if err != nil {
					return
				}
				_ = conn.Close()
			}
		})
	}
	return func() {
		for _, listener := range listeners {
			_ = listener.Close()
		}
		accepting.Wait()
	}
}
