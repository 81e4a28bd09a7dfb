package task

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"hash/crc32"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/muster/muster/internal/util/wake"
)

// ray starts a head on the first node and a worker on each other, and runs the
// command on the first once all are up. With an address, all join that head instead.
type ray struct{}

const (
	rayHeadPort      = "ray-head"
	rayDashboardPort = "ray-dashboard"
	rayNodePort      = "ray-node"
	rayAgentPort     = "ray-agent"
	dialTimeout      = 3 * time.Second
	rayCheckPeriod   = 15 * time.Second
)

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
	up := make([]string, len(t.peers))
	for node := range up {
		up[node] = fmt.Sprint("ray-up/", node)
	}
	token, err := d.token(ctx, t, up[0])
	if err != nil {
		return err
	}
	defaults := d.defaults(t, token)
	head := cmp.Or(t.spec.GetDistribution().GetAddress(), t.endpoint(0, rayHeadPort))
	node, err := d.startNode(ctx, t, head, defaults)
	if err != nil {
		return err
	}
	t.serving = true
	go d.watchNode(ctx, t)
	if err := t.publish(ctx, map[string][]byte{up[t.NodeRank]: []byte(token)}); err != nil {
		return err
	}

	// Ray stays up until the command has ended. The first node then stops its Ray, and the others follow. They get no
	// SIGTERM, since they would wait a long time to deregister from the head.
	if t.NodeRank != 0 {
		t.windDown = func(grace context.Context) {
			if !t.leaving {
				_ = poll(grace, func() (bool, error) { return !listens(grace, t.endpoint(0, rayNodePort)), nil })
				node.Interrupt(syscall.SIGKILL)
			}
		}
		return t.runWork(ctx)
	}
	if err := t.store().Wait(ctx, up...); err != nil {
		return err
	}
	command := t.rankProcess(0, setting("RAY_ADDRESS", head))
	command.defaults = defaults
	driver, err := t.startWork(command)
	if err != nil {
		return err
	}
	t.windDown = func(grace context.Context) {
		driver.Interrupt(syscall.SIGTERM)
		_ = driver.Stop(grace) // the task's end tries again
		node.Interrupt(syscall.SIGKILL)
	}
	return driver.wait(ctx)
}

// token returns the attempt's token, which is empty if the job joins an outside head. The other nodes wait for the key
// in which the first node publishes it.
func (d ray) token(ctx context.Context, t *task, firstUp string) (string, error) {
	switch {
	case d.hasHead(t):
		return rand.Text(), nil
	case t.NodeRank == 0:
		return "", nil
	}
	first, err := t.store().WaitGet(ctx, firstUp)
	if err != nil {
		return "", err
	}
	return string(first.Value), nil
}

// defaults have Ray refuse callers without the token. It would otherwise run the code of anyone who can reach it.
func (ray) defaults(t *task, token string) []string {
	defaults := []string{"RAY_USAGE_STATS_ENABLED=0"}
	if token == "" {
		return defaults
	}
	defaults = append(defaults, "RAY_AUTH_MODE=token")
	// Ray prefers the variable to a file that the job names.
	ownFile := func(s string) bool { return strings.HasPrefix(s, "RAY_AUTH_TOKEN_PATH=") }
	if slices.ContainsFunc(t.environment(process{}), ownFile) {
		return defaults
	}
	return append(defaults, setting("RAY_AUTH_TOKEN", token))
}

// watchNode fails the task if its raylet dies, or the job could wait for its GPUs forever.
func (ray) watchNode(ctx context.Context, t *task) {
	for wake.After(ctx, rayCheckPeriod) {
		if !listens(ctx, t.endpoint(t.NodeRank, rayNodePort)) && wake.After(ctx, blameTimeout) {
			t.fail(fmt.Errorf("the raylet on %s has died", t.name()))
		}
	}
}

// startNode runs "ray start", which exits once the node has joined. What it leaves running stays in its group.
func (d ray) startNode(ctx context.Context, t *task, head string, defaults []string) (*group, error) {
	// Every node uses the head's path for its temporary files. On each host that is a
	// link to the scratch directory of the first task to make it.
	temp := fmt.Sprintf("/tmp/muster-ray-%08x", crc32.ChecksumIEEE([]byte(t.meetingName()+t.endpoint(0, rayNodePort))))
	if err := os.Symlink(t.scratch, temp); err == nil {
		t.atEnd(func() { _ = os.Remove(temp) })
	} else if _, notLink := os.Readlink(temp); notLink != nil {
		return nil, fmt.Errorf("make Ray's directory on %s: %w", t.name(), err)
	}
	// Raylets that start together in one directory choose the same names for their sockets.
	turn := flock.New(filepath.Join(temp, "start.lock"))
	if _, err := turn.TryLockContext(ctx, pollPeriod); err != nil {
		return nil, fmt.Errorf("lock Ray's directory on %s: %w", t.name(), err)
	}
	defer turn.Close()

	// Ray's workers on this node inherit the environment of "ray start".
	node := process{name: "ray start", command: d.startCommand(t, head, temp), defaults: defaults,
		env: t.rankEnvironment(t.NodeRank)}
	if t.NodeRank != 0 {
		node.log = t.Workspace.Log(t.NodeRank)
	}
	g, err := t.start(node)
	if err != nil {
		return nil, err
	}
	return g, g.wait(ctx)
}

func (d ray) startCommand(t *task, head, temp string) []string {
	settings := t.spec.GetDistribution()
	words := []string{
		"ray", "start", "--disable-usage-stats",
		setting("--node-ip-address", t.address()), setting("--num-gpus", len(t.GPUs)),
		setting("--node-manager-port", t.own[rayNodePort]),
		setting("--dashboard-agent-listen-port", t.own[rayAgentPort]),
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
			words = append(words, setting("--dashboard-host", t.address()),
				setting("--dashboard-port", t.own[rayDashboardPort]))
		}
	} else {
		words = append(words, setting("--address", head))
	}
	return t.isolated(shell("exec " + quote(words...) + " " + strings.TrimSpace(t.expand(more))))
}

func listens(ctx context.Context, address string) bool {
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", address)
	return err == nil && conn.Close() == nil
}
