// Package torchclient speaks PyTorch's TCPStore protocol as its client does, for
// tests, fault workloads and benchmarks. It shares no code with the front end,
// and works against PyTorch's own server too.
package torchclient

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"
)

const (
	opValidate byte = iota
	opSet
	opCompareSet
	opGet
	opAdd
	opCheck
	opWait
	opGetNumKeys
	opDeleteKey
	opAppend
	opMultiGet
	opMultiSet
	opCancelWait
	opPing
	opQueuePush
	opQueuePop
	opQueueLen
	opListKeys
	opBarrier
)

const (
	magic = 0x3C85F7CE
	// maxStringBytes is far above what any server stores.
	maxStringBytes = 1 << 30
)

var (
	// ErrTimeout is the error of a wait that was cancelled at its timeout. It
	// leaves the client usable.
	ErrTimeout = errors.New("the wait timed out")
	// ErrQueueEmpty is the error of a pop that found nothing. It leaves the
	// client usable.
	ErrQueueEmpty = errors.New("the queue is empty")
)

// Client is one connection, for one goroutine at a time. Like PyTorch's, it puts
// a slash before each key, never reconnects, and times out only its waits; after
// a network error every call fails. Close interrupts a call.
type Client struct {
	// Timeout bounds the wait in Wait, Get, MultiGet and Barrier. Zero is no bound.
	Timeout time.Duration

	socket net.Conn
	in     *bufio.Reader
	out    []byte
	err    error
}

// Dial connects and greets a server. ctx bounds only that.
func Dial(ctx context.Context, addr string) (*Client, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	return Greet(ctx, socket)
}

// Greet is Dial on a connection that is open already. It closes the connection if it fails.
func Greet(ctx context.Context, socket net.Conn) (*Client, error) {
	c := &Client{socket: socket, in: bufio.NewReaderSize(socket, 512)}
	keep := context.AfterFunc(ctx, func() { _ = c.Close() })
	c.out = binary.LittleEndian.AppendUint32([]byte{opValidate}, magic)
	err := c.Ping()
	if !keep() {
		err = ctx.Err()
	}
	if err != nil {
		_ = c.Close()
		return nil, fmt.Errorf("greeting the TCPStore at %s: %w", socket.RemoteAddr(), err)
	}
	return c, nil
}

// Close may be called from any goroutine.
func (c *Client) Close() error { return c.socket.Close() }

// Ping makes a round trip, and so confirms the writes that have no reply.
func (c *Client) Ping() error {
	const nonce = "ping"
	c.out = append(append(c.out, opPing), nonce...)
	c.send()
	if echo := c.read(len(nonce)); c.err == nil && string(echo) != nonce {
		c.err = fmt.Errorf("a ping was answered with %q", echo)
	}
	return c.err
}

// Set has no reply.
func (c *Client) Set(key string, value []byte) error {
	return c.op(opSet).key(key).bytes(value).send().err
}

// Append has no reply.
func (c *Client) Append(key string, value []byte) error {
	return c.op(opAppend).key(key).bytes(value).send().err
}

// MultiSet has no reply. There must be a value for each key.
func (c *Client) MultiSet(keys []string, values [][]byte) error {
	c.op(opMultiSet).number(int64(len(keys)))
	for i, key := range keys {
		c.key(key).bytes(values[i])
	}
	return c.send().err
}

// Get waits for the key and then reads it.
func (c *Client) Get(key string) ([]byte, error) {
	if err := c.Wait(key); err != nil {
		return nil, err
	}
	return c.Peek(key)
}

// Peek is a bare GET, which PyTorch never sends: a missing key reads as empty.
func (c *Client) Peek(key string) ([]byte, error) {
	value := c.op(opGet).key(key).send().readString()
	return value, c.err
}

// MultiGet waits for the keys and then reads them.
func (c *Client) MultiGet(keys ...string) ([][]byte, error) {
	if err := c.Wait(keys...); err != nil {
		return nil, err
	}
	c.op(opMultiGet).keys(keys).send()
	values := make([][]byte, len(keys))
	for i := range values {
		values[i] = c.readString()
	}
	return values, c.err
}

// CompareSet returns the value now stored, or expected if there is none.
func (c *Client) CompareSet(key string, expected, desired []byte) ([]byte, error) {
	value := c.op(opCompareSet).key(key).bytes(expected).bytes(desired).send().readString()
	return value, c.err
}

// Add returns the sum.
func (c *Client) Add(key string, delta int64) (int64, error) {
	sum := c.op(opAdd).key(key).number(delta).send().readNumber()
	return sum, c.err
}

// Check reports whether all the keys exist.
func (c *Client) Check(keys ...string) (bool, error) {
	answer := c.op(opCheck).keys(keys).send().read(1)
	return c.err == nil && answer[0] == 0, c.err
}

// Delete reports whether the key existed.
func (c *Client) Delete(key string) (bool, error) {
	deleted := c.op(opDeleteKey).key(key).send().readNumber()
	return deleted == 1, c.err
}

// NumKeys counts the store's keys.
func (c *Client) NumKeys() (int64, error) {
	n := c.op(opGetNumKeys).send().readNumber()
	return n, c.err
}

// ListKeys returns the keys that a client can name.
func (c *Client) ListKeys() ([]string, error) {
	var keys []string
	for n := c.op(opListKeys).send().readNumber(); n > 0 && c.err == nil; n-- {
		if key, ok := strings.CutPrefix(string(c.readString()), "/"); ok {
			keys = append(keys, key)
		}
	}
	return keys, c.err
}

// QueuePush has no reply.
func (c *Client) QueuePush(key string, item []byte) error {
	return c.op(opQueuePush).key(key).bytes(item).send().err
}

// QueuePop does not block. PyTorch's blocking pop is Wait, then this.
func (c *Client) QueuePop(key string) ([]byte, error) {
	if length := c.op(opQueuePop).key(key).send().readNumber(); c.err == nil && length == 0 {
		return nil, ErrQueueEmpty
	}
	item := c.readString()
	return item, c.err
}

// QueueLen counts a queue's items.
func (c *Client) QueueLen(key string) (int64, error) {
	n := c.op(opQueueLen).key(key).send().readNumber()
	return n, c.err
}

// Wait returns once each key has existed.
func (c *Client) Wait(keys ...string) error {
	return c.op(opWait).keys(keys).send().awaitWakeUp()
}

// Barrier arrives, and returns once size clients have.
func (c *Client) Barrier(key string, size int64) error {
	return c.op(opBarrier).key(key).number(size).send().awaitWakeUp()
}

func (c *Client) awaitWakeUp() error {
	const woken, cancelled = 0, 1
	if c.Timeout > 0 {
		_ = c.socket.SetReadDeadline(time.Now().Add(c.Timeout))
	}
	answer := c.read(1)
	_ = c.socket.SetReadDeadline(time.Time{})
	want, outcome := byte(woken), error(nil)
	if errors.Is(c.err, os.ErrDeadlineExceeded) {
		c.err, want, outcome = nil, cancelled, ErrTimeout
		// The wake-up may have crossed the cancel.
		if answer = c.op(opCancelWait).send().read(1); answer[0] == woken {
			answer = c.read(1)
		}
	}
	if c.err == nil && answer[0] != want {
		c.err = fmt.Errorf("a wait was answered with %d, not %d", answer[0], want)
	}
	if c.err != nil {
		return c.err
	}
	return outcome
}

func (c *Client) op(op byte) *Client {
	c.out = append(c.out, op)
	return c
}

func (c *Client) number(n int64) *Client {
	c.out = binary.LittleEndian.AppendUint64(c.out, uint64(n))
	return c
}

func (c *Client) bytes(s []byte) *Client {
	c.number(int64(len(s)))
	c.out = append(c.out, s...)
	return c
}

func (c *Client) key(key string) *Client { return c.bytes([]byte("/" + key)) }

func (c *Client) keys(keys []string) *Client {
	c.number(int64(len(keys)))
	for _, key := range keys {
		c.key(key)
	}
	return c
}

func (c *Client) send() *Client {
	if c.err == nil {
		_, c.err = c.socket.Write(c.out)
	}
	c.out = c.out[:0]
	return c
}

// read returns n bytes, which after an error are zero.
func (c *Client) read(n int) []byte {
	got := make([]byte, n)
	if c.err == nil {
		if _, c.err = io.ReadFull(c.in, got); c.err != nil {
			clear(got)
		}
	}
	return got
}

func (c *Client) readNumber() int64 { return int64(binary.LittleEndian.Uint64(c.read(8))) }

func (c *Client) readString() []byte {
	n := c.readNumber()
	if n < 0 || n > maxStringBytes {
		c.err = fmt.Errorf("the server announced a string of %d bytes", uint64(n))
		return nil
	}
	return c.read(int(n))
}
