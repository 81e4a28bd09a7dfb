package membership

import (
	"context"
	"io"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

var (
	outsider   = netip.MustParseAddr("203.0.113.9")
	translated = netip.MustParseAddr("203.0.113.7")
)

// loadGate forms a round of two nodes that open no port, and returns the first one's gate.
func loadGate(
	t *testing.T, c *client.Client, afterJoining func(second *Node),
) (g *gate, second *Node, messages []string) {
	ctx := membertest.Context(t)
	var nodes []*Node
	for _, address := range []string{"192.0.2.1", "192.0.2.2"} {
		n := New(Config{
			Client: c, RunID: "job", MinNodes: 2, MaxNodes: 2, Address: netip.MustParseAddr(address),
			TTL: time.Hour, JoinTimeout: time.Hour, Notify: func(message string) { messages = append(messages, message) },
		})
		t.Cleanup(n.Close)
		n.offer = &pb.NodeOffer{Host: "host at " + address, Address: address, Port: 1, Ranks: 1}
		require.NoError(t, n.sendJoin(ctx, false))
		nodes = append(nodes, n)
	}
	afterJoining(nodes[1])
	g = nodes[0].newGate()
	g.load(ctx, nodes[0], nodes[1].view.GetAssignment())
	return g, nodes[1], messages
}

func TestTheGateAdmitsWhatAHostAdvertisesOrIntroduces(t *testing.T) {
	t.Parallel()
	cluster := membertest.Start(t, 1)
	g, second, messages := loadGate(t, cluster.Client().WithPrefix("team"), func(*Node) {})
	assert.Empty(t, messages)
	cluster.Stop(0)

	ctx := membertest.Context(t)
	require.NoError(t, g.Admit(ctx, second.cfg.Address))
	early := make(chan error, 1)
	go func() { early <- g.Admit(ctx, translated) }()
	require.NoError(t, g.Introduce(ctx, translated, second.token))
	require.NoError(t, <-early)

	require.ErrorContains(t, g.Introduce(ctx, outsider, "a guess"), "no host of the round")
	hasty, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancel()
	require.Error(t, g.Admit(hasty, outsider))
	cluster.Restart(0)
}

func TestTheGateStaysOpenForALauncherThatPublishesNothing(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1).Client()
	g, _, messages := loadGate(t, c, func(second *Node) {
		deleted, err := c.Delete(t.Context(), string(second.hostKey()))
		require.NoError(t, err)
		require.True(t, deleted)
	})
	require.NoError(t, g.Admit(t.Context(), outsider))
	require.Len(t, messages, 1)
	assert.Contains(t, messages[0], "host at 192.0.2.2 has not published its addresses")
}

func TestTheGateAdmitsTheNetworksThatItIsGiven(t *testing.T) {
	c := membertest.Start(t, 1).Client()
	t.Setenv(allowVariable, "172.17.0.0/16, "+translated.String())
	g, _, messages := loadGate(t, c, func(*Node) {})
	assert.Empty(t, messages)
	require.NoError(t, g.Admit(t.Context(), netip.MustParseAddr("172.17.0.2")))
	require.NoError(t, g.Admit(t.Context(), translated))
	require.ErrorContains(t, g.Admit(t.Context(), outsider), "add it to MUSTER_TORCH_ALLOW")

	t.Setenv(allowVariable, "docker0")
	_, _, messages = loadGate(t, c.WithPrefix("other"), func(*Node) {})
	assert.Equal(t, []string{`ignoring MUSTER_TORCH_ALLOW: "docker0" is neither an IP address nor a CIDR network`},
		messages)
}

func TestAStalledLogHoldsUpNoRankAtTheGate(t *testing.T) {
	t.Parallel()
	c, ctx := membertest.Start(t, 1).Client(), membertest.Context(t)
	_, n, _ := loadGate(t, c, func(second *Node) {
		_, err := c.Delete(ctx, string(second.hostKey()))
		require.NoError(t, err)
	})
	g, notified := n.newGate(), false
	n.cfg.Notify = func(string) {
		notified = true
		assert.NoError(t, g.Admit(ctx, outsider))
	}
	g.load(ctx, n, n.view.GetAssignment())
	assert.True(t, notified)
}

func TestSamplingALargePoolIsBoundedAndOutlastsErrors(t *testing.T) {
	sampler, address, calls := natSampler{seen: map[netip.Addr]bool{}}, translated, 0
	once := func() (netip.Addr, error) {
		if calls++; calls == 10 {
			return netip.Addr{}, io.EOF
		}
		address = address.Next()
		return address, nil
	}
	_, err := sampler.introduce(once)
	require.ErrorIs(t, err, io.EOF)
	for _, want := range []int{1 + maxSamples + 1, 1 + maxSamples + 2} {
		gated, err := sampler.introduce(once)
		require.NoError(t, err)
		assert.True(t, gated)
		assert.Equal(t, want, calls)
	}
	assert.Len(t, sampler.seen, calls-1)
}
