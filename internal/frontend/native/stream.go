package native

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/grpcerr"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/api/session"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// Member is what the Calls stream needs beyond a backend: its clients bring
// their own sessions, and move between members by themselves.
type Member interface {
	backend.Backend
	Relay(ctx context.Context, call *pb.Call, reply func(*pb.Reply))
	Read(ctx context.Context, req *pb.Request, parked func(revision int64)) (*pb.Response, error)
	Health() *pb.Health
	// Directory returns the same pointer until it may have changed.
	Directory() *pb.Directory
	Leaving() <-chan struct{}
}

const (
	// maxReads bounds one stream's reads and waits under way.
	maxReads = 1 << 18
	// maxScans bounds those of them whose results are being built.
	maxScans = 4
	// maxQueuedScans bounds the scans that wait for their turn.
	maxQueuedScans = 1024
	// Clients ping every minPingMillis, or less often once that would make more
	// than maxPingsPerSecond. maxPingMillis lets a launcher leave a silent member
	// well within its lease.
	minPingMillis     = 250
	maxPingMillis     = 10_000
	maxPingsPerSecond = 250
)

// RegisterStreams serves StreamService.
func RegisterStreams(server grpc.ServiceRegistrar, member Member) {
	musterrpc.RegisterStreamServiceServer(server, &streamService{member: member})
}

type streamService struct {
	musterrpc.UnimplementedStreamServiceServer
	member  Member
	streams atomic.Int64
}

var errLeaving = grpcerr.ToStatus(pb.Errorf(pb.Code_CODE_CLOSED, "the member is shutting down"))

// run ends a stream when one of its two directions ends, or the member leaves.
// gRPC unblocks the others once the handler has returned.
func (s *streamService) run(directions ...func() error) error {
	ended := make(chan error, len(directions))
	for _, direction := range directions {
		go func() { ended <- direction() }()
	}
	select {
	case err := <-ended:
		return grpcerr.ToStatus(err)
	case <-s.member.Leaving():
		return errLeaving
	}
}

func (s *streamService) Calls(stream musterrpc.StreamService_CallsServer) error {
	s.streams.Add(1)
	defer s.streams.Add(-1)
	c := &callStream{
		service: s, stream: stream, outbox: newOutbox(),
		scans: make(chan struct{}, maxScans), reads: map[uint64]context.CancelFunc{},
	}
	return s.run(c.receive, c.send)
}

func (s *streamService) health() *pb.Health {
	health := s.member.Health()
	health.PingIntervalMs = uint32(min(max(minPingMillis, s.streams.Load()*1000/maxPingsPerSecond), maxPingMillis))
	return health
}

type callStream struct {
	service     *streamService
	stream      musterrpc.StreamService_CallsServer
	outbox      *outbox
	scans       chan struct{}
	queuedScans atomic.Int64

	mu    sync.Mutex
	reads map[uint64]context.CancelFunc
}

func (c *callStream) receive() error {
	ctx := c.stream.Context()
	for c.outbox.awaitRoom(ctx) {
		batch, err := c.stream.Recv()
		if errors.Is(err, io.EOF) {
			// The caller has said all, and still gets its replies.
			c.outbox.finish()
			<-ctx.Done()
		}
		if err != nil {
			return err
		}
		if batch.GetPing() {
			c.outbox.pong()
		}
		for _, call := range batch.GetCalls() {
			c.dispatch(ctx, call)
		}
		for _, id := range batch.GetCancel() {
			c.endRead(id)
		}
	}
	return ctx.Err()
}

func (c *callStream) dispatch(ctx context.Context, call *pb.Call) {
	id, req := call.GetId(), call.GetRequest()
	relayed := req == nil || call.GetKind() != pb.Call_KIND_REQUEST || call.GetSequence() != 0 ||
		request.KindOf(req) != request.Read
	c.outbox.expect(relayed)
	if relayed {
		c.service.member.Relay(ctx, call, func(reply *pb.Reply) {
			c.outbox.addRelayed(&pb.Reply{Id: id, Response: reply.GetResponse(), Error: reply.GetError()})
		})
		return
	}
	req.Credential = cmp.Or(req.GetCredential(), call.GetCredential())
	ctx, refusal := c.beginRead(ctx, id, req)
	if refusal != nil {
		c.outbox.add(&pb.Reply{Id: id, Error: refusal})
		return
	}
	go func() {
		if request.Scans(req) {
			defer c.awaitScanTurn(ctx)()
			if ctx.Err() != nil {
				c.endRead(id)
				c.outbox.add(&pb.Reply{Id: id, Error: session.Retry(false, "the caller gave up").GetError()})
				return
			}
		}
		response, err := c.service.member.Read(ctx, req, func(revision int64) {
			c.outbox.add(&pb.Reply{Id: id, ParkedRevision: revision})
		})
		c.endRead(id)
		reply := &pb.Reply{Id: id, Response: response, Error: pb.AsError(err)}
		if reply.GetError().GetCode() == pb.Code_CODE_CLOSED {
			reply.Error = session.Retry(false, err.Error()).GetError()
		}
		c.outbox.add(reply)
	}()
}

// awaitScanTurn returns once ctx has ended or the scan may run. A few bytes ask
// for a result of any size, so not reading the stream is not enough: one batch of
// scans from a client that takes no replies could fill the memory.
func (c *callStream) awaitScanTurn(ctx context.Context) (done func()) {
	c.queuedScans.Add(1)
	defer c.queuedScans.Add(-1)
	select {
	case c.scans <- struct{}{}:
		c.outbox.awaitRoom(ctx)
		return func() { <-c.scans }
	case <-ctx.Done():
		return func() {}
	}
}

func (c *callStream) beginRead(ctx context.Context, id uint64, req *pb.Request) (context.Context, *pb.Error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reads[id] != nil {
		return nil, pb.Errorf(pb.Code_CODE_INVALID, "call %d is already under way", id)
	}
	if len(c.reads) >= maxReads {
		return nil, pb.Errorf(pb.Code_CODE_BUSY, "this stream already has %d reads and waits under way", maxReads)
	}
	if c.queuedScans.Load() >= maxQueuedScans && request.Scans(req) {
		return nil, pb.Errorf(pb.Code_CODE_BUSY, "this stream already has %d scans waiting", maxQueuedScans)
	}
	ctx, c.reads[id] = context.WithCancel(ctx)
	return ctx, nil
}

func (c *callStream) endRead(id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if cancel := c.reads[id]; cancel != nil {
		cancel()
		delete(c.reads, id)
	}
}

func (c *callStream) send() error {
	var told *pb.Directory
	for {
		replies, pong, more := c.outbox.take(c.stream.Context())
		if !more {
			return c.stream.Context().Err()
		}
		batch := &pb.ReplyBatch{Replies: replies}
		if pong {
			batch.Health = c.service.health()
			// A member in trouble may be far behind.
			if directory := c.service.member.Directory(); directory != told && batch.GetHealth().GetTrouble() == "" {
				batch.Health.Directory, told = directory, directory
			}
		}
		if err := c.stream.Send(batch); err != nil {
			return err
		}
	}
}
