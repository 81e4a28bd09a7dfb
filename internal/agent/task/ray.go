package task

import (
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"
)

// ray starts a head on the first node and a worker on each other, and runs the
// command on the first once all are up. With an address, all join that head instead.
type ray struct{}

const (
	rayHeadPort      = "ray-head"
	rayDashboardPort = "ray-dashboard"
	rayNodePort      = "ray-node"
	rayAgentPort     = "ray-agent"
	rayStartTimeout  = 10 * time.Minute
)

var rayDefaults = []string{"RAY_USAGE_STATS_ENABLED=0"}

func (ray) hasHead(t *task) bool {
	return t.NodeRank == 0 && t.spec.GetDistribution().GetAddress() == ""
}

func (ray) ranks(t *task) []int { return []int{t.NodeRank} }

func (d ray) ports(t *task) map[string]uint32 {
	ports := map[string]uint32{rayNodePort: 0, rayAgentPort: 0}
	if settings := t.spec.GetDistribution(); d.hasHead(t) {
		ports[rayHeadPort] = settings.GetPort()
		if settings.GetIncludeDashboard() {
			ports[rayDashboardPort] = settings.GetDashboardPort()
		}
	}
	return ports
}

func (d ray) run(ctx context.Context, t *task) error {
	head := cmp.Or(t.spec.GetDistribution().GetAddress(), t.endpoint(0, rayHeadPort))
	if !d.hasHead(t) {
		if err := awaitListener(ctx, "Ray's head", head); err != nil {
			return err
		}
	}
	if err := d.startNode(ctx, t, head); err != nil {
		return err
	}
	if t.NodeRank != 0 {
		return t.runWork(ctx)
	}
	for i, peer := range t.peers {
		if err := awaitListener(ctx, "Ray on "+peer.GetNode(), t.endpoint(i, rayNodePort)); err != nil {
			return err
		}
	}
	driver := t.rankProcess(0, setting("RAY_ADDRESS", head))
	driver.defaults = rayDefaults
	return t.runWork(ctx, driver)
}

// startNode returns once this node's raylet is up.
func (d ray) startNode(ctx context.Context, t *task, head string) error {
	// Every node uses the head's path for its temporary files. On each host that is a
	// link to the scratch directory of the first task to make it.
	temp := fmt.Sprintf("/tmp/muster-ray-%08x", crc32.ChecksumIEEE([]byte(t.meetingName()+t.endpoint(0, rayNodePort))))
	if err := os.Symlink(t.scratch, temp); err == nil {
		t.atEnd(func() { _ = os.Remove(temp) })
	} else if _, notLink := os.Readlink(temp); notLink != nil {
		return fmt.Errorf("make Ray's directory on %s: %w", t.name(), err)
	}
	// Raylets that start together in one directory choose the same names for their sockets.
	turn := flock.New(filepath.Join(temp, "start.lock"))
	if _, err := turn.TryLockContext(ctx, pollPeriod); err != nil {
		return fmt.Errorf("lock Ray's directory on %s: %w", t.name(), err)
	}
	defer turn.Close()

	// Ray's workers on this node inherit the environment of "ray start".
	node := process{name: "ray start", command: d.startCommand(t, head, temp), defaults: rayDefaults, env: t.rankEnvironment(t.NodeRank)}
	if t.NodeRank != 0 {
		node.log, node.rank = t.Workspace.Log(t.NodeRank), &t.NodeRank
	}
	if err := t.startHelper(ctx, node); err != nil {
		return err
	}
	return awaitListener(ctx, "Ray on "+t.name(), t.endpoint(t.NodeRank, rayNodePort))
}

func (d ray) startCommand(t *task, head, temp string) []string {
	settings := t.spec.GetDistribution()
	words := []string{
		"ray", "start", "--block", "--disable-usage-stats",
		setting("--node-ip-address", t.address()), setting("--num-gpus", len(t.GPUs)),
		setting("--node-manager-port", t.own[rayNodePort]), setting("--dashboard-agent-listen-port", t.own[rayAgentPort]),
		"--min-worker-port=0", "--max-worker-port=0",
	}
	if cpus := t.spec.GetResources().GetCpusPerInstance(); cpus > 0 {
		words = append(words, setting("--num-cpus", cpus))
	}
	more := settings.GetWorkerNodeAdditionalArgs()
	if d.hasHead(t) {
		more = settings.GetHeadNodeAdditionalArgs()
		words = append(words, "--head", setting("--port", t.own[rayHeadPort]),
			setting("--temp-dir", temp), setting("--include-dashboard", settings.GetIncludeDashboard()))
		if settings.GetIncludeDashboard() {
			words = append(words, setting("--dashboard-host", t.address()), setting("--dashboard-port", t.own[rayDashboardPort]))
		}
	} else {
		words = append(words, setting("--address", head))
	}
	return shell("exec " + quote(words...) + " " + strings.TrimSpace(t.expand(more)))
}

// awaitListener waits until something takes connections at an address.
func awaitListener(ctx context.Context, what, address string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, rayStartTimeout, fmt.Errorf("%s did not come up at %s within %v", what, address, rayStartTimeout))
	defer cancel()
	dialer := net.Dialer{Timeout: time.Second}
	return poll(ctx, func() (bool, error) {
		conn, err := dialer.DialContext(ctx, "tcp", address)
		if err != nil {
			return false, nil
		}
		return true, conn.Close()
	})
}
