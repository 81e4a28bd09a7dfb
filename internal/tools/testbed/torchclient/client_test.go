package torchclient_test

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/tools/testbed/torchclient"
)

func TestEveryCall(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := tcpstore.Serve(listener, tcpstore.Config{Store: membertest.Start(t, 1).Client()})
	defer func() { assert.NoError(t, server.Shutdown(t.Context())) }()
	c, err := torchclient.Dial(t.Context(), listener.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	result := func(value any, err error) any {
		t.Helper()
		require.NoError(t, err)
		return value
	}

	c.Timeout = time.Millisecond
	require.ErrorIs(t, c.Wait("a"), torchclient.ErrTimeout)
	require.ErrorIs(t, c.Barrier("gate", 2), torchclient.ErrTimeout)
	c.Timeout = membertest.Timeout
	require.NoError(t, c.Barrier("gate", 2))

	require.NoError(t, c.MultiSet([]string{"a", "b"}, [][]byte{[]byte("1"), nil}))
	require.NoError(t, c.Append("a", []byte("2")))
	assert.EqualValues(t, 10, result(c.Add("a", -2)))
	assert.EqualValues(t, "text", result(c.CompareSet("b", nil, []byte("text"))))
	assert.Equal(t, [][]byte{[]byte("10"), []byte("text")}, result(c.MultiGet("a", "b")))
	assert.Equal(t, true, result(c.Delete("a")))
	assert.Equal(t, false, result(c.Check("a", "b")))
	assert.Empty(t, result(c.Peek("a")))
	assert.Equal(t, []string{"b", "gate"}, result(c.ListKeys()))
	assert.EqualValues(t, 2, result(c.NumKeys()))

	require.NoError(t, c.QueuePush("q", []byte("item")))
	assert.EqualValues(t, 1, result(c.QueueLen("q")))
	assert.EqualValues(t, "item", result(c.QueuePop("q")))
	_, err = c.QueuePop("q")
	require.ErrorIs(t, err, torchclient.ErrQueueEmpty)

	_, err = c.Add("b", 1)
	require.Error(t, err, "the server hangs up")
	require.Error(t, c.Set("a", nil), "and the client does not reconnect")
}
