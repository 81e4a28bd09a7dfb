package transport

import (
	"bytes"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport/greeting"
)

// scriptedConn reads from a script, and writes to out.
type scriptedConn struct {
	net.Conn
	script io.Reader
	out    io.Writer
}

func (c *scriptedConn) Read(p []byte) (int, error)     { return c.script.Read(p) }
func (c *scriptedConn) Write(p []byte) (int, error)    { return c.out.Write(p) }
func (*scriptedConn) LocalAddr() net.Addr              { return nil }
func (*scriptedConn) Close() error                     { return nil }
func (*scriptedConn) SetDeadline(time.Time) error      { return nil }
func (*scriptedConn) SetReadDeadline(time.Time) error  { return nil }
func (*scriptedConn) SetWriteDeadline(time.Time) error { return nil }

// FuzzPeerConnection covers all from the greeting to the requests that the handler is given.
func FuzzPeerConnection(f *testing.F) {
	for _, message := range []*peerpb.Message{
		{Body: &peerpb.Message_Append{Append: &peerpb.Append{Term: 2,
			Entries: []*peerpb.LogEntry{{Data: []byte("x")}}}}},
		{Body: &peerpb.Message_InstallSnapshot{InstallSnapshot: &peerpb.InstallSnapshot{Term: 2, Size: 3}}},
		{Body: &peerpb.Message_Term{}},
		{Id: 1, Error: "a reply in place of a request"},
	} {
		var stream bytes.Buffer
		require.NoError(f, greeting.Hello{Protocol: greeting.Protocol, Cluster: 7, From: 1, To: 2}.Write(&stream))
		for range 2 {
			require.NoError(f, newFramedConn(&scriptedConn{out: &stream}).send(message))
		}
		f.Add(stream.Bytes())
	}
	f.Add([]byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n\r\n"))

	member := New(f.Context(), configOf(2, "b"))
	member.Serve(&echo{})
	f.Cleanup(member.Close)

	f.Fuzz(func(t *testing.T, stream []byte) {
		require.Error(t, member.serveConn(&scriptedConn{script: bytes.NewReader(stream), out: io.Discard}))
		require.Empty(t, member.inbound, "the connection was not forgotten")
	})
}
