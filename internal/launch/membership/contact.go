package membership

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	contactPeriod = awake.Period
	// noticeDelay is how long an outage lasts before the user is told, so that an election is not reported.
	noticeDelay = 3 * time.Second
)

// contact tracks whether the cluster is within reach.
type contact struct {
	// clock is for all of the node's timeouts. watchContact reads it often enough.
	clock awake.Clock

	mu      sync.Mutex
	trouble error
	since   time.Time // when the cluster last became reachable or unreachable
}

func (c *contact) state() (since time.Time, trouble error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.since, c.trouble
}

func (c *contact) record(trouble error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now := c.clock.Now(); (trouble == nil) != (c.trouble == nil) {
		c.since = now
	}
	c.trouble = trouble
}

func (n *Node) watchContact() {
	for reported := false; wake.After(n.life, contactPeriod); {
		n.contact.record(n.cfg.Client.Trouble())
		switch since, trouble := n.contact.state(); {
		case trouble != nil && !reported && n.contact.clock.Since(since) >= noticeDelay:
			n.notifyf("the cluster is out of reach; still trying, and running ranks are left running: %v", trouble)
			reported = true
		case trouble == nil && reported:
			n.notifyf("the cluster is within reach again")
			reported = false
		}
	}
}

// outOfReach is why a node gave up on the cluster.
type outOfReach struct{ failure *pb.Error }

func (e *outOfReach) Error() string { return e.failure.Error() }
func (e *outOfReach) Unwrap() error { return e.failure }

// giveUpAfter returns a context that ends, with an *outOfReach as its cause, once
// the cluster has been out of reach for timeout(), counting from now at the earliest.
func (c *contact) giveUpAfter(
	parent context.Context, timeout func() time.Duration,
) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	start := c.clock.Now()
	go func() {
		for wake.After(ctx, contactPeriod) {
			since, trouble := c.state()
			if limit := timeout(); trouble != nil && min(c.clock.Since(start), c.clock.Since(since)) >= limit {
				message := fmt.Sprintf("gave up on the cluster after %v: %v", limit, trouble)
				cancel(&outOfReach{&pb.Error{Code: pb.Code_CODE_UNREACHABLE, Message: message}})
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}
