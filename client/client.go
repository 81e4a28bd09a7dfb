package client

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/client/internal/link"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/security/certs"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Config says where the cluster is.
type Config struct {
	// Endpoints are members' client addresses, as host:port or as http or https URLs.
	// The client also learns the addresses that the voters advertise, from any
	// member that it reaches at one of those.
	Endpoints []string
	// FixedEndpoints limits the client to the Endpoints that it is given.
	FixedEndpoints bool
	TLS            TLS
	// Dial, if set, makes every connection in place of a net.Dialer.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)

	// User comes with a Password, or with a PasswordFile that is read at each
	// login. The client logs in when the cluster asks, and again whenever its token
	// ends. Without a User or Token, it is the user that its certificate names.
	User, Password, PasswordFile string
	// Token comes from Login. Once it ends, calls fail with ErrUnauthenticated.
	Token string
}

// Client is a connection to a cluster, seen through a prefix.
type Client struct {
	link *link.Link
	// calls is link, with the login if there is one.
	calls  session.Link
	writer *session.Writer
	// granted is the latest lease from Grant, for KeepAlive.
	granted  *atomic.Pointer[grant]
	prefix   string
	fence    *pb.Token
	token    string
	confined bool
}

var _ backend.Backend = (*Client)(nil)

// New begins to connect, and returns without waiting for that.
func New(config Config) (*Client, error) {
	if err := config.checkLogin(); err != nil {
		return nil, err
	}
	l, err := link.New(config.Endpoints, config.FixedEndpoints, certs.ClientOptions(config.TLS), config.Dial)
	if err != nil {
		return nil, err
	}
	var calls session.Link = l
	if config.User != "" {
		calls = l.LogInAs(config.User, config.password)
	}
	return &Client{
		link: l, calls: calls, writer: session.NewWriter(calls), granted: new(atomic.Pointer[grant]),
		token: config.Token,
	}, nil
}

// WithPrefix returns a view in which key k is the key prefix/k of c. It shares
// c's connection. A prefix is a path, so "trial1" never covers "trial10".
func (c *Client) WithPrefix(prefix string) *Client {
	view := *c
	view.prefix = keyrange.Join(c.prefix, prefix)
	return &view
}

// WithFence returns a view whose calls are refused, and whose waits end, once
// the round with that token is over.
func (c *Client) WithFence(fence *pb.Token) *Client {
	view := *c
	view.fence = fence
	return &view
}

// Prefix is the view's whole prefix.
func (c *Client) Prefix() string { return c.prefix }

func (c *Client) below(prefix []byte) []byte {
	return []byte(keyrange.Join(c.prefix, string(prefix)))
}

func (c *Client) scoped(req *pb.Request) *pb.Request {
	if c.prefix == "" && c.fence == nil && c.token == "" && !c.confined {
		return req
	}
	req = backend.Envelope(req)
	req.Prefix = c.below(req.GetPrefix())
	credential, confined := c.identity(req.GetCredential())
	req.Credential, req.Confined = credential, confined || req.GetConfined()
	if req.GetFence() == nil {
		req.Fence = c.fence
	}
	return req
}

// checkText refuses strings that are not UTF-8. gRPC would end the stream that
// all callers share rather than decode them.
func checkText(req *pb.Request) *pb.Error {
	if req.GetTxn() != nil && utf8.ValidString(req.GetCredential()) { // it has no other strings
		return nil
	}
	if _, err := proto.Marshal(req); err != nil {
		return pb.Errorf(pb.Code_CODE_INVALID, "the request cannot be encoded: %v", err)
	}
	return nil
}

// Do runs any native request, below the view's prefix. The request must not be
// changed afterwards: if ctx ends first, it may still be on its way.
func (c *Client) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if request.KindOf(req) == request.Write {
		return c.Start(ctx, req)()
	}
	req = c.scoped(req)
	if err := cmp.Or(request.Validate(req), checkText(req)); err != nil {
		return nil, err
	}
	return session.Repeat(ctx, c.calls, req)
}

// Start is Do for a write that is not to be waited for yet. Writes are applied
// in the order they were started. It blocks only while 32,768 writes, or 128 MiB
// of them, are unanswered. The caller must call wait, once.
func (c *Client) Start(ctx context.Context, req *pb.Request) (wait func() (*pb.Response, error)) {
	req = c.scoped(req)
	if err := cmp.Or(request.ValidateWrite(req), checkText(req)); err != nil {
		return backend.Failed(err)
	}
	return c.writer.Start(ctx, context.Background(), req)
}

// WatchStream yields a watch's responses, the first of which has Created set.
// Recv is for one goroutine at a time, and its errors are final.
// RequestProgress makes it return a response without events once it has caught up.
type WatchStream = interface {
	Recv() (*pb.WatchResponse, error)
	RequestProgress()
}

// OpenWatch starts a watch that lasts until ctx ends. After a failover it
// resumes at the next revision, so no event is missed or repeated.
func (c *Client) OpenWatch(ctx context.Context, req *pb.WatchRequest) WatchStream {
	credential, confined := c.identity(req.GetCredential())
	return c.link.Watch(ctx, &pb.WatchRequest{
		Prefix: c.below(req.GetPrefix()), Key: req.GetKey(), End: req.GetEnd(),
		StartRevision: req.GetStartRevision(), ReturnPrevious: req.GetReturnPrevious(),
		Credential: credential, Confined: confined || req.GetConfined(),
	})
}

// Identity names the cluster and the member last heard from, and that member's
// term. All are zero before the first connection.
func (c *Client) Identity() (cluster, member, term uint64) {
	health := c.link.Health()
	return health.GetClusterId(), health.GetMemberId(), health.GetTerm()
}

// LocalAddr is the source address of the connection to the cluster: an address
// of this host that the cluster's network can reach.
func (c *Client) LocalAddr(ctx context.Context) (netip.Addr, error) { return c.link.LocalAddr(ctx) }

// Trouble is nil while the client is connected to a member that can serve.
func (c *Client) Trouble() error {
	if trouble := c.link.Trouble(); trouble != nil {
		return trouble
	}
	return nil
}

// Close ends the connection, for every view of it, and fails the calls under
// way. It does not revoke leases.
func (c *Client) Close() error {
	const goodbyeTimeout = 500 * time.Millisecond
	ctx, cancel := context.WithTimeout(context.Background(), goodbyeTimeout)
	defer cancel()
	c.writer.Close(ctx)
	c.link.Close()
	return nil
}
