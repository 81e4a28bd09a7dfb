package ranks

import (
	"bufio"
	"bytes"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode/utf8"
)

const (
	// maxLineBytes is the length at which a line is broken.
	maxLineBytes = 64 << 10
	// The last lines of a rank are at most so many, from so much of its output.
	tailLines = 20
	tailBytes = 4 << 10
	// idlePipeTimeout is how long a pipe may stay idle and open after the rank's process tree has gone.
	idlePipeTimeout = time.Second
)

// output passes on both streams of one rank, and remembers their end.
type output struct {
	prefix   string
	log      io.Writer
	finished atomic.Bool

	mu       sync.Mutex
	tail     []byte
	stderrAt time.Time // the last write to stderr
}

// stream reads one of the two, and records what it reads.
type stream struct {
	*output
	pipe     *os.File
	isStderr bool
}

func (s stream) Read(p []byte) (int, error) {
	if s.finished.Load() {
		s.finish(s.pipe)
	}
	n, err := s.pipe.Read(p)
	if n == 0 {
		return 0, err
	}
	s.mu.Lock()
	s.tail = append(s.tail, p[max(n-tailBytes, 0):n]...)
	s.tail = s.tail[max(len(s.tail)-tailBytes, 0):]
	if s.isStderr {
		s.stderrAt = time.Now()
	}
	s.mu.Unlock()
	if s.log != nil {
		_, _ = s.log.Write(p[:n]) // a full disk must not stop the job
	}
	return n, err
}

func (o *output) finish(pipes ...*os.File) {
	o.finished.Store(true)
	for _, pipe := range pipes {
		_ = pipe.SetReadDeadline(time.Now().Add(idlePipeTimeout)) // fails if it is closed already
	}
}

func (o *output) pump(pipe *os.File, to io.Writer, isStderr bool) {
	defer pipe.Close()
	lines := bufio.NewScanner(stream{o, pipe, isStderr})
	lines.Buffer(nil, maxLineBytes+utf8.UTFMax)
	lines.Split(splitLines)
	for line := []byte(o.prefix); lines.Scan(); {
		line = append(line[:len(o.prefix)], lines.Bytes()...)
		if last := line[len(line)-1]; last != '\n' && last != '\r' {
			line = append(line, '\n')
		}
		_, _ = to.Write(line) // a closed terminal must not stop the job
	}
}

// splitLines keeps each line's end. A lone CR is one too, so that progress bars show.
func splitLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	end := bytes.IndexAny(data, "\r\n") + 1
	switch {
	case end > 0 && data[end-1] == '\n':
	case end > 0 && end < len(data):
		if data[end] == '\n' {
			end++
		}
	case len(data) > maxLineBytes:
		for end = maxLineBytes; end > maxLineBytes-utf8.UTFMax && !utf8.RuneStart(data[end]); {
			end--
		}
	case atEOF && len(data) > 0:
		end = len(data)
	default:
		return 0, nil, nil
	}
	return end, data[:end], nil
}

func (o *output) lastStderr() time.Time {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.stderrAt
}

func (o *output) lastLines() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	lines := strings.FieldsFunc(string(o.tail), func(r rune) bool { return r == '\n' || r == '\r' })
	return strings.Join(lines[max(len(lines)-tailLines, 0):], "\n")
}
