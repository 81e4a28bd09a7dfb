package task

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// keyPrefix holds the keys through which the tasks of a job find each other.
	keyPrefix = "muster/jobs"
	// withdrawTimeout is how long a task that has ended tries to delete its keys.
	withdrawTimeout = 3 * time.Second
)

// meetingName is the name of this attempt's keys, below keyPrefix.
func (t *task) meetingName() string {
	return fmt.Sprintf("%s.%d.%d", t.spec.GetId(), t.Job.GetSerial(), t.attempt())
}

// checkAddresses refuses a node with a loopback address if the job also has nodes on other hosts.
func (t *task) checkAddresses() error {
	local := func(peer *pb.Task) bool { return net.ParseIP(peer.GetAddress()).IsLoopback() }
	i := slices.IndexFunc(t.peers, func(peer *pb.Task) bool { return !local(peer) })
	if i >= 0 && local(t.peers[t.NodeRank]) {
		return fmt.Errorf("%s has the address %s, which %s at %s cannot reach; start its agent with --advertise-addr",
			t.name(), t.address(), t.peers[i].GetNode(), t.peers[i].GetAddress())
	}
	return nil
}

// endpoint returns the host:port of one of a node's ports.
func (t *task) endpoint(node int, port string) string {
	return hostPort(t.peers[node].GetAddress(), t.peers[node].GetStatus().GetPorts()[port])
}

func hostPort(host string, port uint32) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

// store has the keys that the attempt's tasks publish.
func (t *task) store() *client.Client {
	return t.Client.WithPrefix(keyrange.Join(keyPrefix, "tasks/"+t.meetingName()))
}

// publish writes keys that last as long as this task.
func (t *task) publish(ctx context.Context, values map[string][]byte) error {
	t.atEnd(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), withdrawTimeout)
		defer cancel()
		for key := range values {
			_, _ = t.store().Delete(ctx, key) // or else it goes with the agent's lease
		}
	})
	return t.store().MultiSet(ctx, values, client.WithLease(t.Lease))
}
