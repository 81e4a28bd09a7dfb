package link

import (
	"context"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

// connectedTo returns a link that dials nothing, and takes its one endpoint for connected.
func connectedTo(t *testing.T, given string) *Link {
	l := &Link{}
	e, err := l.parseEndpoint(given)
	require.NoError(t, err)
	l.endpoints, l.current = []*endpoint{e}, newConnection(t.Context(), l, e)
	l.current.local, l.current.remote, l.current.health = netip.MustParseAddr("10.0.0.9"), "10.0.0.1:2379", &pb.Health{ClusterId: 7}
	return l
}

func (l *Link) told(own string, voters ...string) (known []string) {
	l.current.directory = &pb.Directory{OwnUrls: []string{own}, VoterUrls: voters}
	l.learn()
	for _, e := range l.endpoints {
		known = append(known, e.addr)
	}
	return known
}

func TestWhichAddressesAreLearned(t *testing.T) {
	const a, b, c = "http://a:2379", "http://b:2379", "http://c:2379"
	l := connectedTo(t, "a:2379")
	assert.Equal(t, []string{"a:2379", "b:2379"}, l.told(a, a, b, b, "http://localhost:2379", "http://0.0.0.0:2379", "nonsense"))
	assert.Equal(t, []string{"a:2379", "c:2379"}, l.told(a, c), "the given stay and the learned go")

	assert.Equal(t, []string{"alias:2379", "10.0.0.1:2379", "b:2379"}, connectedTo(t, "alias:2379").told("http://10.0.0.1:2379", "http://10.0.0.1:2379", b))
	assert.Equal(t, []string{"tunnel:1"}, connectedTo(t, "tunnel:1").told(a, a, b), "it went round a tunnel")
	assert.Equal(t, []string{"a:2379", "c:2379"}, connectedTo(t, "https://a:2379").told("https://a:2379", b, "https://c:2379"), "it gave up TLS")

	l = connectedTo(t, "a:2379")
	l.fixed = true
	assert.Equal(t, []string{"a:2379"}, l.told(a, a, b))
}

func TestALearnedAddressOfAnotherClusterIsLeft(t *testing.T) {
	l := connectedTo(t, "a:2379")
	l.told("http://a:2379", "http://b:2379")
	c := newConnection(t.Context(), l, l.endpoints[1])
	c.noteHealth(&pb.Health{ClusterId: 7})
	require.NoError(t, c.ctx.Err())
	c.noteHealth(&pb.Health{ClusterId: 8})
	require.ErrorContains(t, context.Cause(c.ctx), "belongs to cluster 8")
}
