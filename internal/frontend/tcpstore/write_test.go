package tcpstore

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
)

func TestNoWriteIsAppliedBehindOneThatFails(t *testing.T) {
	p := start(t)
	filler := ops.Append([]byte("/data"), make([]byte, maxValueBytes))
	for range request.MaxAppendedBytes / maxValueBytes {
		_, err := p.store.Do(t.Context(), ops.Batch(filler))
		require.NoError(t, err)
	}
	r, release := p.raw(), p.store.hold()
	r.send(opSet, "/first", "v")
	p.eventually("the first write is on its way", func() bool { return len(p.store.seen()) == 1 })
	r.send(opSet, "/second", "v", opAppend, "/data", "too much", opSet, "/data is ready", "")
	r.send(opAdd, "/count", 1)
	p.eventually("all are read", func() bool { return p.unfinishedWrites.Load() == 5 })
	release()
	r.expectClosed()
	p.eventually("all have ended", func() bool { return p.unfinishedWrites.Load() == 0 })
	p.raw().send(opListKeys).expect(3, "/data", "/first", "/second")
	assert.Contains(t, p.log.String(), `write="APPEND \"/data\""`)
}

func TestWritesBehindAnUncommittedOneShareATransaction(t *testing.T) {
	const writes = 100
	p := start(t)
	r, release := p.raw(), p.store.hold()
	for range writes {
		r.send(opAppend, "/k", "x")
	}
	p.eventually("all are read", func() bool { return p.unfinishedWrites.Load() == writes })
	release()
	r.send(opGet, "/k").expect(strings.Repeat("x", writes))
	assert.LessOrEqual(t, len(p.store.seen()), 2)
}
