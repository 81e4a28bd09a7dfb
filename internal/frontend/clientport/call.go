package clientport

import (
	"context"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/tap"
)

const (
	// callBytes is about what gRPC keeps for a call, and the stacks of those that serve it.
	callBytes = 16 << 10
	// headerOverhead and replyOverhead are what gRPC spends on keeping one, however short.
	headerOverhead = 64
	replyOverhead  = 256
	// holdOverhead is about the nested structs of a reply that is not yet encoded, however short.
	holdOverhead = 384
	// prefixBytes come before each message.
	prefixBytes = 5
)

// Call is what is held for one gRPC call, until both its stream and its handler
// have ended. A nil Call, which came by no socket of a Port, counts nothing.
type Call struct {
	conn *meteredConn
	// into is what the request that is being received will be decoded into.
	into any

	// The connection's lock guards the rest.
	held [kinds]int64
	// undecoded and unsent are bytes on the wire. serving is the latest request's part
	// of held[forCalls], and sending is gRPC's part of held[forReplies].
	undecoded, unsent   int64
	serving, sending    int64
	streaming, handling bool
}

// callContext holds the Call, to save an allocation.
type callContext struct {
	context.Context
	call Call
}

type callKey struct{}

func (c *callContext) Value(key any) any {
	if key == (callKey{}) {
		return &c.call
	}
	return c.Context.Value(key)
}

// CallOf takes the context of a gRPC handler.
func CallOf(ctx context.Context) *Call {
	call, _ := ctx.Value(callKey{}).(*Call)
	return call
}

// openCall runs in a connection's reader, just after a call's headers. It refuses
// none, since gRPC would keep the timer of the call's deadline until that is due.
func openCall(ctx context.Context, info *tap.Info) (context.Context, error) {
	a := accountOf(ctx)
	if a == nil {
		return ctx, nil
	}
	cost := callBytes + len(info.FullMethodName)
	for name, values := range info.Header {
		for _, value := range values {
			cost += len(name) + len(value) + headerOverhead
		}
	}
	conn := a.Conn.(*meteredConn)
	opened := &callContext{ctx, Call{conn: conn, streaming: true}}
	conn.mu.Lock()
	defer conn.unlockAndShed()
	conn.calls[conn.opening] = &opened.call
	opened.call.charge(forCalls, int64(cost))
	return opened, nil
}

// charge needs the lock.
func (c *Call) charge(k kind, bytes int64) {
	if bytes == 0 || c.conn.closed || (!c.streaming && !c.handling) {
		return
	}
	c.held[k] += bytes
	c.conn.held[k].Add(bytes)
	c.conn.pools.of[k].used.Add(bytes)
	if k == forArrivals && bytes < 0 {
		c.conn.ease()
	}
}

// release needs the lock.
func (c *Call) release() {
	for k := range kinds {
		c.charge(k, -c.held[k])
	}
}

// endStream needs the lock.
func (c *Call) endStream() {
	if !c.handling {
		c.release()
	}
	c.streaming = false
}

// beginHandler says why the call may not be served, if it may not.
func (c *Call) beginHandler(service string) error {
	if c == nil {
		return nil
	}
	if pools := c.conn.pools; !pools.admits(c.conn) {
		if strings.HasPrefix(service, "etcdserverpb.") {
			return rpctypes.ErrGRPCRequestTooManyRequests
		}
		return status.Error(codes.ResourceExhausted, pools.refusal)
	}
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if !c.streaming || c.conn.closed {
		return status.FromContextError(context.Canceled).Err()
	}
	c.handling = true
	return nil
}

// endHandler takes the handler's error, which gRPC keeps until the stream ends.
func (c *Call) endHandler(err error) {
	if c == nil {
		return
	}
	if err != nil {
		c.Hold(len(err.Error()))
	}
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if !c.streaming {
		c.release()
	}
	c.handling = false
}

// receive has the codec report the next request's size.
func (c *Call) receive(decode func(any) error, into any) error {
	if c == nil {
		return decode(into)
	}
	c.conn.mu.Lock()
	c.charge(forCalls, -c.serving) // who asks for the next has done with the last
	c.serving = 0
	c.conn.mu.Unlock()
	c.into = into
	err := decode(c)
	c.into = nil
	return err
}

func (c *Call) decoded(size int) {
	c.conn.mu.Lock()
	defer c.conn.unlockAndShed()
	c.charge(forArrivals, -drain(&c.undecoded, int64(size+prefixBytes), c.held[forArrivals]))
	c.serving += int64(size)
	c.charge(forCalls, int64(size))
}

// queue notes a reply that gRPC is about to be given. The ledger counts a large one.
func (c *Call) queue(size int) {
	if c == nil {
		return
	}
	cost := int64(replyOverhead)
	if size < largeBytes {
		cost += int64(size)
	}
	c.conn.mu.Lock()
	defer c.conn.unlockAndShed()
	c.unsent += int64(size + prefixBytes)
	c.sending += cost
	c.charge(forReplies, cost)
}

// sent needs the lock.
func (c *Call) sent(bytes int64) {
	freed := drain(&c.unsent, bytes, c.sending)
	c.sending -= freed
	c.charge(forReplies, -freed)
}

// drain takes bytes from a queue, and returns their part of its cost.
func drain(queued *int64, bytes, cost int64) int64 {
	if bytes >= *queued {
		*queued = 0
		return cost
	}
	part := cost * bytes / *queued
	*queued -= bytes
	return part
}

// Hold counts memory that a handler keeps until its caller takes more replies,
// and returns what to give to Release. What is still held ends with the call.
func (c *Call) Hold(bytes int) (held int) {
	if c == nil {
		return 0
	}
	weight := min(int64(bytes+holdOverhead), c.conn.pools.of[forReplies].ceiling/shares)
	c.conn.mu.Lock()
	defer c.conn.unlockAndShed()
	c.charge(forReplies, weight)
	return int(weight)
}

// Release undoes Hold.
func (c *Call) Release(held int) {
	if held > 0 {
		c.conn.mu.Lock()
		defer c.conn.mu.Unlock()
		c.charge(forReplies, -int64(held))
	}
}

// PutOff reports whether a read should be refused for now, and not held, since
// many replies are queued on the port. It counts and logs the refusal.
func (c *Call) PutOff() bool {
	if c == nil || !c.conn.pools.of[forReplies].crowded() {
		return false
	}
	c.conn.pools.putOff(c.conn)
	return true
}
