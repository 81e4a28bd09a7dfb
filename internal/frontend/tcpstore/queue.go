package tcpstore

import (
	"bytes"
	"context"
	"errors"
	"net"
	"time"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// claimHold is how long a woken client has to send its QUEUE_POP. PyTorch's blocking
// pop sends it at once, but a plain wait on a queue looks the same and sends none.
const claimHold = 2 * time.Second

// heldClaim is the claim of a client that has been woken. Whichever goroutine stops the timer owns the claim.
type heldClaim struct {
	queue, key []byte
	expiry     *time.Timer
}

// claimForWaiter reports whether the client may be woken. It returns false if the queue is empty again.
func (c *conn) claimForWaiter(ctx context.Context, queue []byte) (wake bool, err error) {
	claims := c.server.claims
	key, err := claims.acquire(ctx, queue, true)
	if key != nil {
		expiry := time.AfterFunc(claimHold, func() { claims.lapse(queue, key) })
		c.held = &heldClaim{queue: queue, key: key, expiry: expiry}
	}
	// Wake the client on errors too. errUnclaimed means that this is a plain wait, and a store that is too full for a
	// claim must still let its queues be drained. Any other error will recur in the pop, and is reported there.
	return key != nil || err != nil, ctx.Err()
}

// takeClaim returns the key of the client's claim if it is on queue, and releases any other.
func (c *conn) takeClaim(queue []byte) []byte {
	held := c.held
	if held == nil || !bytes.Equal(held.queue, queue) || !held.expiry.Stop() {
		c.releaseClaim()
		return nil
	}
	c.held = nil
	return held.key
}

func (c *conn) releaseClaim() {
	if c.held != nil && c.held.expiry.Stop() {
		c.server.claims.releaseLater(c.held.key)
	}
	c.held = nil
}

// pop answers a QUEUE_POP. If the client has disconnected by then, the item is lost, as on PyTorch's server: putting it
// back would reorder the queue.
func (c *conn) pop(cmd *command) error {
	popped, err := c.popItem(cmd)
	if err != nil {
		return err
	}
	if popped.GetCount() == 0 {
		return numberReply(0).writeTo(c.socket)
	}
	return numberReply(popped.GetCount(), popped.GetItem()).writeTo(c.socket)
}

// popItem pops an item that no other client has claimed, or returns nil if there is none. Only a client that was woken
// for an item waits to see whether the other claims are used.
func (c *conn) popItem(cmd *command) (*pb.OpResult, error) {
	queue := cmd.keys[0]
	s := c.server
	woken := c.held != nil && bytes.Equal(c.held.queue, queue)
	for claim := c.takeClaim(queue); ; {
		txn := &pb.Txn{Success: []*pb.Op{ops.Pop(queue), ops.Delete(lapsesOn(queue))}}
		if claim == nil {
			key, end := claimsOn(queue)
			txn.Compares = []*pb.Compare{{Key: key, End: end, Target: &pb.Compare_Version{}}}
		} else {
			txn.Compares = []*pb.Compare{{Key: claim, Target: &pb.Compare_Present{Present: true}}}
			txn.Success = append(txn.Success, ops.Delete(claim))
		}
		resp, err := c.write(cmd, ops.Txn(txn))
		if err != nil || resp.GetTxn().GetSucceeded() {
			return ops.First(resp), err
		}
		switch claim, err = s.claims.acquire(s.serving, queue, woken); {
		case s.stopping():
			if claim != nil {
				s.claims.releaseLater(claim)
			}
			return nil, net.ErrClosed
		case errors.Is(err, errUnclaimed):
			return nil, nil
		case err != nil: // see claimForWaiter
			resp, err = c.write(cmd, ops.Batch(ops.Pop(queue)))
			return ops.First(resp), err
		case claim == nil:
			return nil, nil
		}
	}
}
