package link

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/grpccodec"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

const (
	pingInterval = 250 * time.Millisecond
	// A crowded member asks for longer intervals, of which only maxTick is spent
	// waiting for the answer.
	maxTick = time.Second
	// A member is given up after missedPings ticks without a word. Each time
	// that happens with no call answered between, the allowance doubles, up to
	// maxDoublings times: a link that is slow, not dead, then gets its call through.
	missedPings  = 4
	maxDoublings = 5
	// greetingPings is the allowance for a first answer. Other endpoints are being
	// tried meanwhile, and dialling again only adds to a crowd at a busy member.
	greetingPings = 20

	streamWindowBytes     = 4 << 20
	connectionWindowBytes = 16 << 20
	// readBufferBytes is held for as long as the connection. Large frames bypass it.
	readBufferBytes = 4 << 10
)

var errSilent = errors.New("no answer")

// connection is one Calls stream, on a gRPC channel of its own. A new channel
// has none of the back-off that an old one would remember.
type connection struct {
	link     *Link
	endpoint *endpoint
	ctx      context.Context
	end      context.CancelCauseFunc
	outgoing wake.Signal

	// These are set before the connection is published.
	streams musterrpc.StreamServiceClient
	files   musterrpc.FileServiceClient
	local   netip.Addr
	remote  string

	// health and directory, which is nil once learned, are guarded by the link's lock.
	directory *pb.Directory
	health    *pb.Health
	heard     atomic.Bool
	pingDue   atomic.Bool
}

func newConnection(ctx context.Context, l *Link, e *endpoint) *connection {
	c := &connection{link: l, endpoint: e, outgoing: wake.NewSignal()}
	c.ctx, c.end = context.WithCancelCause(ctx)
	return c
}

// run lasts as long as the connection, and returns why it ended.
func (c *connection) run() (failure string, refused bool) {
	var helpers sync.WaitGroup
	helpers.Go(c.ping)
	c.end(c.stream(&helpers))
	helpers.Wait()
	cause := context.Cause(c.ctx)
	if dialing, ok := errors.AsType[*net.OpError](cause); ok {
		return dialing.Err.Error(), false
	}
	return status.Convert(cause).Message(), isRefusal(cause)
}

func (c *connection) stream(helpers *sync.WaitGroup) error {
	// Dialling here, not in gRPC, gives plain errors and the local address.
	raw, err := c.link.dial(c.ctx, "tcp", c.endpoint.addr)
	if err != nil {
		return err
	}
	defer raw.Close()
	if local, ok := raw.LocalAddr().(*net.TCPAddr); ok {
		c.local = local.AddrPort().Addr().Unmap()
	}
	c.remote = raw.RemoteAddr().String()
	conn, err := c.secure(listeningConn{raw, &c.heard})
	if err != nil {
		return err
	}
	channel, err := grpc.NewClient("passthrough:///"+c.endpoint.addr,
		grpc.WithContextDialer(dialOnce(conn)),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(streamWindowBytes), grpc.WithStaticConnWindowSize(connectionWindowBytes),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32), grpc.ForceCodecV2(grpccodec.Client())),
		grpc.WithDisableRetry(), grpc.WithReadBufferSize(readBufferBytes),
	)
	if err != nil {
		return err
	}
	defer channel.Close()
	c.streams, c.files = musterrpc.NewStreamServiceClient(channel), musterrpc.NewFileServiceClient(channel)
	stream, err := c.streams.Calls(c.ctx)
	if err != nil {
		return err
	}
	helpers.Go(func() { c.send(stream) })
	for {
		batch, err := stream.Recv()
		if err != nil {
			return err
		}
		c.receive(batch)
	}
}

// listeningConn takes any byte as a sign of life, since a large message on a
// slow link can take longer than a member is allowed to be silent.
type listeningConn struct {
	net.Conn
	heard *atomic.Bool
}

func (c listeningConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.heard.Store(true)
	}
	return n, err
}

func dialOnce(conn net.Conn) func(context.Context, string) (net.Conn, error) {
	var used atomic.Bool
	return func(context.Context, string) (net.Conn, error) {
		if used.Swap(true) {
			return nil, net.ErrClosed
		}
		return conn, nil
	}
}

// ping counts ticks rather than time, so a client that was itself paused does
// not blame the member.
func (c *connection) ping() {
	for missed := 0; ; {
		if missed == 0 {
			c.heard.Store(false)
			c.pingDue.Store(true)
			c.outgoing.Raise()
		}
		tick, allowance, _ := c.pace()
		if !wake.After(c.ctx, tick) {
			return
		}
		if missed++; c.heard.Load() {
			missed = 0
			if _, _, rest := c.pace(); rest > 0 && !wake.After(c.ctx, rest) {
				return
			}
		} else if missed >= allowance {
			c.giveUp()
			return
		}
	}
}

// pace is how often to look for an answer, how many times, and how long to rest after one.
func (c *connection) pace() (tick time.Duration, allowance int, rest time.Duration) {
	c.link.mu.Lock()
	defer c.link.mu.Unlock()
	allowance = missedPings << min(c.link.silences, maxDoublings)
	interval := cmp.Or(time.Duration(c.health.GetPingIntervalMs())*time.Millisecond, pingInterval)
	switch {
	case c.health == nil:
		return interval, max(allowance, greetingPings), 0
	case !c.healthy():
		// Ask often, to be there as soon as it recovers.
		const faster = 4
		interval, allowance = interval/faster, allowance*faster
		tick = min(interval, maxTick/faster)
	default:
		tick = min(interval, maxTick)
	}
	return tick, allowance, interval - tick
}

func (c *connection) giveUp() {
	c.link.mu.Lock()
	defer c.link.mu.Unlock()
	if c.link.current == c {
		c.link.silences++
	}
	c.end(errSilent)
}

func (c *connection) send(stream musterrpc.StreamService_CallsClient) {
	l := c.link
	for c.outgoing.Wait(c.ctx) {
		batch := &pb.CallBatch{Ping: c.pingDue.Swap(false)}
		l.mu.Lock()
		if l.current == c && l.calls.fill(batch) {
			c.outgoing.Raise()
		}
		l.mu.Unlock()
		if batch.GetPing() || len(batch.GetCalls()) > 0 || len(batch.GetCancel()) > 0 {
			if stream.Send(batch) != nil {
				return // Recv reports why
			}
		}
	}
}

func (c *connection) receive(batch *pb.ReplyBatch) {
	l := c.link
	replies := batch.GetReplies()
	calls := make([]*call, len(replies))
	l.mu.Lock()
	health := batch.GetHealth()
	if health != nil {
		c.heed(health)
	}
	if health != nil && c.ctx.Err() == nil {
		// Each report of trouble prompts a fresh choice, since a stay may have run out.
		if c.health == nil || !c.healthy() || health.GetTrouble() != "" {
			l.changed.Raise()
		}
		c.health, c.endpoint.conn = health, c
	}
	if l.current == c {
		l.health = c.health
		for i, reply := range replies {
			calls[i], l.silences, l.desertions = l.calls.match(reply), 0, 0
		}
	}
	l.mu.Unlock()
	for i, call := range calls {
		if call != nil {
			call.reply(replies[i])
		}
	}
}
