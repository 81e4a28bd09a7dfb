package logqueue

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/bubble"
)

// output records each write once accept, which may block, has let it pass.
type output struct {
	accept func() error
	lines  []string
}

func (o *output) Write(line []byte) (int, error) {
	if err := o.accept(); err != nil {
		return 0, err
	}
	o.lines = append(o.lines, string(line))
	return len(line), nil
}

func stalledOutput() (_ *output, resume func()) {
	resumed := make(chan struct{})
	return &output{accept: func() error { <-resumed; return nil }}, func() { close(resumed) }
}

func TestAStalledOutputLosesItsOldestLinesAndIsToldHowMany(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const lineBytes, kept, written = 1024, maxBytes / 1024, 3000
		out, resume := stalledOutput()
		q, before := New(out), Dropped()
		q.UseJSON()
		_, _ = io.WriteString(q, "stuck")
		synctest.Wait()
		for i := range written {
			fmt.Fprintf(q, "%*d", lineBytes, i)
		}
		assert.EqualValues(t, written-kept, Dropped()-before)

		resume()
		q.Close()
		require.Len(t, out.lines, 2+kept)
		var notice struct{ Lines int }
		require.NoError(t, json.Unmarshal([]byte(out.lines[1]), &notice))
		assert.Equal(t, written-kept, notice.Lines)
		for i, line := range out.lines[2:] {
			require.Equal(t, fmt.Sprint(written-kept+i), strings.TrimSpace(line))
		}
	})
}

func TestLinesThatAnOutputRefusesAreCounted(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		out := &output{accept: func() error { return syscall.ENOSPC }}
		q := New(out)
		for range 3 {
			_, _ = io.WriteString(q, "refused")
		}
		synctest.Wait()
		out.accept = func() error { return nil }
		_, _ = io.WriteString(q, "taken")
		q.Close()
		require.Len(t, out.lines, 2)
		assert.Contains(t, out.lines[0], "lines=3")
		assert.Equal(t, "taken", out.lines[1])
	})
}

func TestCloseWaitsForASlowOutputButNotForAStalledOne(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		slow := &output{accept: func() error { time.Sleep(stallTimeout / 2); return nil }}
		stalled, resume := stalledOutput()
		defer resume()
		for out, want := range map[*output]time.Duration{slow: 3 * stallTimeout, stalled: stallTimeout} {
			q, began := New(out), time.Now()
			for range 6 {
				_, _ = io.WriteString(q, "line")
			}
			q.Close()
			assert.Equal(t, want, time.Since(began))
		}
		assert.Len(t, slow.lines, 6)
	})
}
