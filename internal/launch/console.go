package launch

import (
	"context"
	"fmt"
	"io"
	"os"
	"sync"
)

// queuedNews bounds the messages that wait for a slow terminal. More are dropped.
const queuedNews = 256

// console keeps lines whole, and keeps a slow terminal from holding up anything
// but the ranks that write to it.
type console struct {
	mu    sync.Mutex // held for each line
	news  chan string
	quit  chan struct{}
	quiet chan struct{}
}

func newConsole(tell func(string)) *console {
	c := &console{news: make(chan string, queuedNews), quit: make(chan struct{}), quiet: make(chan struct{})}
	go func() {
		defer close(c.quiet)
		for {
			select {
			case message := <-c.news:
				c.mu.Lock()
				tell(message)
				c.mu.Unlock()
			case <-c.quit:
				if len(c.news) == 0 {
					return
				}
			}
		}
	}()
	return c
}

func (c *console) notify(message string) {
	select {
	case c.news <- message:
	default:
	}
}

// close waits for the queued news to be told, unless ctx ends.
func (c *console) close(ctx context.Context) {
	close(c.quit)
	select {
	case <-c.quiet:
	case <-ctx.Done():
	}
}

// QueueNews returns a tell that never waits for the terminal, and a flush that
// waits for what is queued until ctx ends. Flush once, after the last message.
func QueueNews(tell func(string)) (_ func(string), flush func(ctx context.Context)) {
	c := newConsole(tell)
	return c.notify, c.close
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// writer has one lock for both streams, since they are often one pipe.
func (c *console) writer(to io.Writer) io.Writer {
	return writerFunc(func(line []byte) (int, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		return to.Write(line)
	})
}

// watch tells of the first failure to write a log.
func (c *console) watch(log *os.File) io.Writer {
	var once sync.Once
	return writerFunc(func(p []byte) (int, error) {
		n, err := log.Write(p)
		if err != nil {
			once.Do(func() { c.notify(fmt.Sprintf("the job goes on, but its log will have gaps: %v", err)) })
		}
		return n, err
	})
}
