package tcpstore

import (
	"context"
	"net"

	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Backpressure: a connection is not read while its unfinished writes fill this budget.
const (
	writeBudgetBytes = 16 << 20
	maxPendingWrites = 1024
)

// A turn begins only when the previous one has committed. Otherwise a value could be rejected while the key that
// announces it is applied. The writes that arrive meanwhile are sent together as one batch.
type writeTurn chan struct{}

// noWrite is the turn before a connection's first.
var noWrite = func() writeTurn {
	past := make(writeTurn)
	close(past)
	return past
}()

// outcome waits for a write to finish, and returns its result.
type outcome = func() (*pb.Response, error)

// pendingWrite is a write that has been read from the socket but has not finished.
type pendingWrite struct {
	cmd   *command
	cost  int64
	began metering.Moment
}

// admit waits until the connection's budget has room for a write.
func (c *conn) admit(cmd *command, bytes int) (pendingWrite, error) {
	cost := int64(min(max(bytes, writeBudgetBytes/maxPendingWrites), writeBudgetBytes))
	if err := c.writeBudget.Acquire(c.server.writing, cost); err != nil {
		return pendingWrite{}, err
	}
	c.server.unfinishedWrites.Add(1)
	return pendingWrite{cmd: cmd, cost: cost, began: metering.Now()}, nil
}

// finish ends a write. A failure is logged, and closes the connection.
func (c *conn) finish(w pendingWrite, err error) {
	s := c.server
	s.Meter.Observe(request.Write, metering.Now()-w.began, pb.AsError(err))
	if err != nil && !c.writeFailed.Swap(true) {
		if s.writing.Err() == nil {
			s.Logger.Error("closing a TCPStore connection because a write failed",
				"client", c.socket.RemoteAddr(), "write", w.cmd.String(), "error", err)
		}
		c.close()
	}
	c.writeBudget.Release(w.cost)
	s.unfinishedWrites.Add(-1)
}

// nextTurn starts a new turn. It closes the open batch, so that no later write can overtake the turn.
func (c *conn) nextTurn() (previous, turn writeTurn) {
	c.batchMu.Lock()
	c.openBatch = nil
	c.batchMu.Unlock()
	previous, c.lastWrite = c.lastWrite, make(writeTurn)
	return previous, c.lastWrite
}

// send makes one write, unless an earlier write of the connection has failed.
func (c *conn) send(req *pb.Request) (*pb.Response, error) {
	if c.writeFailed.Load() {
		return nil, net.ErrClosed
	}
	return c.server.Store.Start(c.server.writing, req)()
}

// takeTurn gives write the connection's next turn. The caller must call commit, from any goroutine, even if the
// connection has closed. If the write fails, commit returns net.ErrClosed.
func (c *conn) takeTurn(cmd *command, bytes int, write outcome) (commit outcome, err error) {
	pending, err := c.admit(cmd, bytes)
	if err != nil {
		return nil, err
	}
	previous, turn := c.nextTurn()
	return func() (resp *pb.Response, err error) {
		defer close(turn)
		<-previous
		if err = net.ErrClosed; !c.writeFailed.Load() {
			resp, err = write()
		}
		if c.finish(pending, err); err != nil {
			return nil, net.ErrClosed
		}
		return resp, nil
	}, nil
}

// write runs req behind the connection's earlier writes, and waits for it.
func (c *conn) write(cmd *command, req *pb.Request) (*pb.Response, error) {
	commit, err := c.takeTurn(cmd, req.SizeVT(), func() (*pb.Response, error) { return c.send(req) })
	if err != nil {
		return nil, err
	}
	return commit()
}

// batch is a run of writes that have no reply, and share one turn.
type batch struct{ writes []batchedWrite }

type batchedWrite struct {
	pendingWrite
	req *pb.Request
}

func (c *conn) writeUnanswered(cmd *command) error {
	for _, req := range unansweredWrites(cmd) {
		pending, err := c.admit(cmd, req.SizeVT())
		if err != nil {
			return err
		}
		c.server.signals.sending(cmd)
		if write := (batchedWrite{pending, req}); !c.joinBatch(write) {
			c.startBatch(write)
		}
	}
	return nil
}

func (c *conn) joinBatch(write batchedWrite) bool {
	c.batchMu.Lock()
	defer c.batchMu.Unlock()
	if c.openBatch != nil {
		c.openBatch.writes = append(c.openBatch.writes, write)
	}
	return c.openBatch != nil
}

func (c *conn) startBatch(first batchedWrite) {
	b := &batch{writes: []batchedWrite{first}}
	previous, turn := c.nextTurn()
	c.batchMu.Lock()
	c.openBatch = b
	c.batchMu.Unlock()
	c.server.goroutines.Go(func() {
		defer close(turn)
		<-previous
		c.batchMu.Lock()
		if c.openBatch == b {
			c.openBatch = nil
		}
		c.batchMu.Unlock()
		c.commitBatch(b.writes)
	})
}

// commitBatch sends writes as one transaction. If the cluster rejects it, each half is sent separately, so that the
// writes before the faulty one are still applied.
func (c *conn) commitBatch(writes []batchedWrite) {
	var steps []*pb.Op
	for _, w := range writes {
		steps = append(steps, w.req.GetTxn().GetSuccess()...)
	}
	resp, err := c.send(ops.Batch(steps...))
	if err != nil && len(writes) > 1 && notApplied(err) {
		c.commitBatch(writes[:len(writes)/2])
		c.commitBatch(writes[len(writes)/2:])
		return
	}
	for _, w := range writes {
		c.server.signals.sent(w.cmd, resp)
		c.finish(w.pendingWrite, err)
	}
}

// notApplied reports whether a write that failed is known to have had no effect.
func notApplied(err error) bool {
	failure := pb.AsError(err)
	return !failure.GetOutcomeUnknown() && failure.GetCode() != pb.Code_CODE_RESULT_LOST
}

// flush returns nil once the writes up to last have committed.
func (c *conn) flush(ctx context.Context, last writeTurn) error {
	select {
	case <-last:
	case <-ctx.Done():
		return ctx.Err()
	}
	if c.writeFailed.Load() {
		return net.ErrClosed
	}
	return nil
}
