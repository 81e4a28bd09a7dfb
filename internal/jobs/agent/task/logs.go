package task

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
)

const (
	// reserveName is a file in the workspace that reserves disk space, so that a log can still say that it has lost
	// output.
	reserveName  = "log-reserve"
	reserveBytes = 256 << 10
)

// logFile is a log whose Write never fails, since a full disk must not stop the job.
// It says what it has lost as soon as it can be written to again.
type logFile struct {
	task *task
	file *os.File

	mu sync.Mutex
	// lost counts the bytes since the last that were written, and cause is why.
	lost  uint64
	cause error
}

// lostOutput is what all of a task's logs have lost.
type lostOutput struct {
	mu    sync.Mutex
	bytes uint64
	cause error
}

// openLog returns a log that is open until the task ends.
func (t *task) openLog(path string) (*logFile, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	log := &logFile{task: t, file: file}
	t.atEnd(log.close)
	return log, nil
}

func (t *task) reservePath() string { return filepath.Join(string(t.Workspace), reserveName) }

// reserveRoom ignores errors, since the disk may be full already.
func (t *task) reserveRoom() {
	_ = os.Remove(t.reservePath()) // an earlier attempt's
	file, err := os.OpenFile(t.reservePath(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil {
		_, _ = io.CopyN(file, rand.Reader, reserveBytes) // zeros take no room on a disk that compresses
		_ = file.Close()
	}
}

func (l *logFile) Write(data []byte) (int, error) {
	if l == nil { // a task may fail before it has a log
		return len(data), nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	written, err := 0, l.markGap()
	if err == nil {
		written, err = l.file.Write(data)
	}
	if err != nil {
		lost := uint64(len(data) - written)
		l.lost, l.cause = l.lost+lost, cmp.Or(errors.Unwrap(err), err)
		l.task.loseOutput(lost, l.cause)
	}
	return len(data), nil
}

func (l *logFile) markGap() error {
	if l.lost == 0 {
		return nil
	}
	_, err := fmt.Fprintf(l.file, "\nmuster: %d bytes of output were lost here: %v\n", l.lost, l.cause)
	if err == nil {
		l.lost = 0
	}
	return err
}

func (l *logFile) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = os.Remove(l.task.reservePath()) // the task's processes are gone, and cannot take the room
	_ = l.markGap()                     // the job's status says it too
	_ = l.file.Close()
}

// loseOutput reports the first lost output on the job. The total is reported when the task ends.
func (t *task) loseOutput(bytes uint64, cause error) {
	t.lost.mu.Lock()
	defer t.lost.mu.Unlock()
	if t.lost.cause == nil {
		t.Logger.Warn("the job's logs are losing output", "error", cause)
		t.NoteLogs(fmt.Sprint("the logs have lost output: ", cause))
	}
	t.lost.bytes, t.lost.cause = t.lost.bytes+bytes, cmp.Or(t.lost.cause, cause)
}

func (t *task) reportLostOutput() {
	t.lost.mu.Lock()
	defer t.lost.mu.Unlock()
	if t.lost.cause != nil {
		t.NoteLogs(fmt.Sprintf("the logs have lost %s of output: %v", humanize.IBytes(t.lost.bytes), t.lost.cause))
	}
}

// pipeToLog makes a named pipe that leads to a log, for a process that the task does not start itself.
func (t *task) pipeToLog(pipe, path string) error {
	log, err := t.openLog(path)
	if err != nil {
		return err
	}
	if err := syscall.Mkfifo(pipe, 0o600); err != nil {
		return fmt.Errorf("make the pipe %s: %w", pipe, err)
	}
	// While this end is open, the pipe neither blocks waiting for the process nor reaches EOF.
	held, err := os.OpenFile(pipe, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	from, err := os.Open(pipe)
	if err != nil {
		_ = held.Close()
		return err
	}
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		_, _ = io.Copy(log, from)
	}()
	t.atEnd(func() {
		_ = held.Close()
		select {
		case <-drained:
		case <-time.After(flushTimeout):
		}
		_ = from.Close()
	})
	return nil
}
