// Package logqueue buffers log lines for an output that may stall, such as a pipe whose reader has stopped or a file on
// a hung disk. Logging never blocks: lines that the output does not accept are dropped and counted.
package logqueue

import (
	"bytes"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/muster/muster/internal/util/wake"
)

const (
	// maxBytes holds several thousand lines, so that a burst loses none to an output that is merely slow.
	maxBytes = 1 << 20
	// Close gives up if the output accepts no line for stallTimeout, and in any case after closeTimeout.
	stallTimeout = time.Second
	closeTimeout = 5 * time.Second
)

var dropped atomic.Uint64

// Dropped returns how many lines this process's queues have dropped.
func Dropped() uint64 { return dropped.Load() }

// Queue is a writer that takes one whole line in each Write.
type Queue struct {
	out  io.Writer
	json atomic.Bool
	// arrived wakes drain. drain raises wrote after each line, and closes done when it returns.
	arrived, wrote wake.Signal
	done           chan struct{}

	mu    sync.Mutex
	lines [][]byte
	size  int
	// unreported counts the dropped lines that have not yet been reported in the output.
	unreported int
	closed     bool
}

func New(out io.Writer) *Queue {
	q := &Queue{out: out, arrived: wake.NewSignal(), wrote: wake.NewSignal(), done: make(chan struct{})}
	go q.drain()
	return q
}

// UseJSON makes the queue report dropped lines in JSON, to match the rest of the log.
func (q *Queue) UseJSON() { q.json.Store(true) }

// Write neither blocks nor fails. A full queue drops its oldest lines, since the last ones say why a process ended.
func (q *Queue) Write(line []byte) (int, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.lines) > 0 && q.size+len(line) > maxBytes {
		q.pop()
		q.unreported++
		dropped.Add(1)
	}
	q.lines = append(q.lines, bytes.Clone(line))
	q.size += len(line)
	q.arrived.Raise()
	return len(line), nil
}

// pop requires q.mu to be held.
func (q *Queue) pop() []byte {
	line := q.lines[0]
	q.lines[0] = nil
	q.lines = q.lines[1:]
	q.size -= len(line)
	return line
}

// next waits for a line, and also returns how many were dropped just before it.
func (q *Queue) next() (line []byte, missing int, open bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.lines) == 0 {
		if q.closed {
			return nil, 0, false
		}
		q.mu.Unlock()
		<-q.arrived
		q.mu.Lock()
	}
	missing, q.unreported = q.unreported, 0
	return q.pop(), missing, true
}

// drain writes one line at a time, because only short writes are atomic on a pipe that several processes share.
func (q *Queue) drain() {
	defer close(q.done)
	for unreported := 0; ; q.wrote.Raise() {
		line, missing, open := q.next()
		if !open {
			return
		}
		if unreported += missing; unreported > 0 && q.report(unreported) == nil {
			unreported = 0
		}
		if _, err := q.out.Write(line); err != nil {
			unreported++
			dropped.Add(1)
		}
	}
}

func (q *Queue) report(lines int) error {
	var notice bytes.Buffer
	logger := hclog.New(&hclog.LoggerOptions{Output: &notice, JSONFormat: q.json.Load()})
	logger.Warn("dropped log lines that this output did not take", "lines", lines)
	_, err := q.out.Write(notice.Bytes())
	return err
}

// Close waits until the queued lines are written, unless the output stalls. Lines logged later may be lost.
func (q *Queue) Close() {
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	q.arrived.Raise()
	for deadline := time.After(closeTimeout); ; {
		select {
		case <-q.wrote:
			continue
		case <-q.done:
		case <-time.After(stallTimeout):
		case <-deadline:
		}
		return
	}
}
