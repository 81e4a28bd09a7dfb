package transport

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

const (
	lengthBytes = 4
	// maxFrameBytes leaves room for the largest log entry.
	maxFrameBytes = 40 << 20
	bufferBytes   = 64 << 10
	// maxScratchBytes bounds what a connection keeps between frames, in each direction.
	maxScratchBytes = 1 << 20
	writeTimeout    = 30 * time.Second
)

// framedConn carries messages, each after its big-endian length. One goroutine reads; any may write.
type framedConn struct {
	net.Conn
	in       *bufio.Reader
	received scratch

	writeMu sync.Mutex
	sent    scratch
}

type scratch []byte

// take returns size bytes, valid until the next call.
func (s *scratch) take(size int) []byte {
	if size > maxScratchBytes {
		return make([]byte, size)
	}
	*s = slices.Grow((*s)[:0], size)
	return (*s)[:size]
}

func newFramedConn(conn net.Conn) *framedConn {
	return &framedConn{Conn: conn, in: bufio.NewReaderSize(conn, bufferBytes)}
}

func (c *framedConn) send(message *peerpb.Message) error {
	size := message.SizeVT()
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	frame := c.sent.take(lengthBytes + size)
	binary.BigEndian.PutUint32(frame, uint32(size))
	if _, err := message.MarshalToSizedBufferVT(frame); err != nil {
		return err
	}
	_, err := c.Write(frame)
	return err
}

// Write gives up on a peer that takes nothing for writeTimeout.
func (c *framedConn) Write(data []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(writeTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Write(data)
}

func (c *framedConn) receive() (*peerpb.Message, error) {
	length, err := c.in.Peek(lengthBytes)
	if err != nil {
		return nil, err
	}
	size := lengthBytes + int(binary.BigEndian.Uint32(length))
	if size > maxFrameBytes {
		return nil, fmt.Errorf("a frame claims %d bytes, over the limit of %d", size, maxFrameBytes)
	}
	var frame []byte
	if size <= bufferBytes {
		if frame, err = c.in.Peek(size); err == nil {
			_, err = c.in.Discard(size) // frame stays valid until the next read
		}
	} else {
		frame = c.received.take(size)
		_, err = io.ReadFull(c.in, frame)
	}
	if err != nil {
		return nil, err
	}
	message := &peerpb.Message{}
	return message, message.UnmarshalVT(frame[lengthBytes:])
}
