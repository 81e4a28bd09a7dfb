package testbed

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/transport/greeting"
)

func TestReadDialer(t *testing.T) {
	var hello bytes.Buffer
	require.NoError(t, greeting.Hello{From: 0xbeef}.Write(&hello))
	for _, opening := range []string{
		hello.String(), "GET /raft/stream/message/beef HTTP/1.1\r\nHost: m2\r\nX-Server-From: beef\r\n\r\n",
	} {
		id, err := readDialer(strings.NewReader(opening))
		require.NoError(t, err)
		assert.EqualValues(t, 0xbeef, id)
	}
}

func TestTheConnectionOfAnUnsignedRequestIsNotReused(t *testing.T) {
	relayEnd, memberEnd := net.Pipe()
	r, err := startRelay(func(context.Context) (net.Conn, error) { return relayEnd, nil }, readDialer)
	require.NoError(t, err)
	t.Cleanup(r.close)
	caller, err := dialTCP(t.Context(), r.addr())
	require.NoError(t, err)
	defer caller.Close()
	_, err = io.WriteString(caller, "GET /raft/probing HTTP/1.1\r\nHost: m2\r\n\r\n")
	require.NoError(t, err)

	request, err := http.ReadRequest(bufio.NewReader(memberEnd))
	require.NoError(t, err)
	assert.Equal(t, "/raft/probing", request.URL.Path)
	assert.True(t, request.Close)
}
