package tcpstore

import (
	"context"
	"net"

	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/metering"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A connection is not read further while its unfinished writes fill this budget.
const (
	writeBudgetBytes = 16 << 20
	maxPendingWrites = 1024
)

// writeTurn is a write's place in its connection's order. Writes start one after
// another, which is the order the backend applies them in, and then overlap.
type writeTurn struct {
	started chan struct{}
	// settled closes when this write and all before it have committed or failed.
	settled chan struct{}
}

// noWrite is the turn before a connection's first.
var noWrite = func() writeTurn {
	past := make(chan struct{})
	close(past)
	return writeTurn{started: past, settled: past}
}()

// outcome waits for a write to end.
type outcome = func() (*pb.Response, error)

// enqueue gives req the connection's next turn. The caller must call commit,
// from any goroutine; it outlives the connection. A failed write is logged and
// closes the connection, and commit then returns net.ErrClosed.
func (c *conn) enqueue(cmd *command, req *pb.Request) (commit outcome, err error) {
	return c.takeTurn(cmd, req.SizeVT(), func() outcome { return c.server.Store.Start(c.server.writing, req) })
}

// takeTurn is enqueue for any write whose place in the backend's order is fixed once start returns.
func (c *conn) takeTurn(cmd *command, bytes int, start func() outcome) (commit outcome, err error) {
	s := c.server
	cost := int64(min(max(bytes, writeBudgetBytes/maxPendingWrites), writeBudgetBytes))
	if err := c.writeBudget.Acquire(s.writing, cost); err != nil {
		return nil, err
	}
	s.unfinishedWrites.Add(1)
	previous, turn := c.lastWrite, writeTurn{started: make(chan struct{}), settled: make(chan struct{})}
	c.lastWrite = turn

	return func() (*pb.Response, error) {
		defer close(turn.settled)
		defer s.unfinishedWrites.Add(-1)
		defer c.writeBudget.Release(cost)

		began := metering.Now()
		<-previous.started
		wait := func() (*pb.Response, error) { return nil, net.ErrClosed }
		if !c.writeFailed.Load() {
			wait = start()
		}
		close(turn.started)
		resp, err := wait()
		s.observeWrite(began, err)
		<-previous.settled

		if err != nil && !c.writeFailed.Swap(true) && s.writing.Err() == nil {
			s.Logger.Error("closing a TCPStore connection because a write failed", "client", c.socket.RemoteAddr(), "write", cmd.String(), "error", err)
		}
		if c.writeFailed.Load() {
			c.close()
			return nil, net.ErrClosed
		}
		return resp, nil
	}, nil
}

// write runs req behind the connection's earlier writes, and waits for it.
func (c *conn) write(cmd *command, req *pb.Request) (*pb.Response, error) {
	commit, err := c.enqueue(cmd, req)
	if err != nil {
		return nil, err
	}
	return commit()
}

func (c *conn) writeUnanswered(cmd *command) error {
	for _, req := range unansweredWrites(cmd) {
		commit, err := c.enqueue(cmd, req)
		if err != nil {
			return err
		}
		c.server.goroutines.Go(func() { _, _ = commit() })
	}
	return nil
}

// flush returns nil once the writes up to last have committed.
func (c *conn) flush(ctx context.Context, last writeTurn) error {
	select {
	case <-last.settled:
	case <-ctx.Done():
		return ctx.Err()
	}
	if c.writeFailed.Load() {
		return net.ErrClosed
	}
	return nil
}

func (s *Server) observeWrite(began metering.Moment, err error) {
	var failure *pb.Error
	if err != nil {
		failure = pb.AsError(err)
	}
	s.Meter.Observe(request.Write, metering.Now()-began, failure)
}
