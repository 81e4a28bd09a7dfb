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
	// A busy member asks for longer ping intervals. At most maxTick of each interval is spent waiting for the answer.
	maxTick = time.Second
	// A connection is dropped after missedPings ticks without any data. Each time that happens with no call answered in
	// between, the limit doubles, up to maxDoublings times, so that a call eventually gets through a slow link.
	missedPings  = 4
	maxDoublings = 5
	// greetingPings is the limit for the first answer. Other endpoints are being tried meanwhile, and redialling would
	// only add load to a busy member.
	greetingPings = 20

	streamWindowBytes     = 4 << 20
	connectionWindowBytes = 16 << 20
	// readBufferBytes stays allocated for the life of the connection. Large frames bypass it.
	readBufferBytes = 4 << 10
)

var errSilent = errors.New("no answer")

// connection is one Calls stream on its own gRPC channel. Using a new channel avoids gRPC's reconnection back-off.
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

	// The link's lock guards directory and health. directory is nil once learn has used it.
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

// run blocks until the connection ends, and returns why.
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
	conn, err := c.secure(activityConn{raw, &c.heard})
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

// activityConn counts any received byte as a sign of life, since a large message on a slow link can take longer than
// the ping timeout.
type activityConn struct {
	net.Conn
	heard *atomic.Bool
}

func (c activityConn) Read(p []byte) (int, error) {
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

// ping counts ticks rather than time, so that a client that was itself paused does not blame the member.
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

// pace returns how often to check for an answer, how many checks may fail, and how long to rest after an answer.
func (c *connection) pace() (tick time.Duration, allowance int, rest time.Duration) {
	c.link.mu.Lock()
	defer c.link.mu.Unlock()
	allowance = missedPings << min(c.link.pingTimeouts, maxDoublings)
	interval := cmp.Or(time.Duration(c.health.GetPingIntervalMs())*time.Millisecond, pingInterval)
	switch {
	case c.health == nil:
		return interval, max(allowance, greetingPings), 0
	case !c.healthy():
		// Ping more often, to notice a recovery quickly.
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
		c.link.pingTimeouts++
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
		c.noteHealth(health)
	}
	if health != nil && c.ctx.Err() == nil {
		// Choose again at each report of trouble, since stayUntil may have passed.
		if c.health == nil || !c.healthy() || health.GetTrouble() != "" {
			l.changed.Raise()
		}
		c.health = health
		c.endpoint.conn = c
	}
	if l.current == c {
		l.health = c.health
		for i, reply := range replies {
			calls[i] = l.calls.match(reply)
			l.pingTimeouts, l.troubleSwitches = 0, 0
		}
	}
	l.mu.Unlock()
	for i, call := range calls {
		if call != nil {
			call.reply(replies[i])
		}
	}
}
