package tcpstore

import (
	"bytes"
	"math"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestValues(t *testing.T) {
	p := start(t)
	r := p.raw()
	r.send(opGet, "/a").expect("")
	r.send(opCheck, 1, "/a").expect(notReady)
	r.send(opSet, "/a", "").send(opCheck, 2, "/a", "/a").expect(ready)
	r.send(opCheck, 2, "/a", "/b").expect(notReady)
	r.send(opAppend, "/b", "x").send(opAppend, "/b", "y").send(opGet, "/b").expect("xy")
	r.send(opMultiSet, 3, "/a", "first", "//\x00\xff", "odd", "/a", "last")
	r.send(opMultiGet, 4, "/a", "/none", "//\x00\xff", "/a").expect("last", "", "odd", "last")
	r.send(opAdd, "init/", 1).expect(1)
	r.send(opGetNumKeys).expect(4)
	r.send(opDeleteKey, "/b").expect(1).send(opDeleteKey, "/b").expect(0)
	r.send(opListKeys).expect(3, "//\x00\xff", "/a", "init/")
	r.send(opMultiSet, 0).send(opMultiGet, 0).send(opCheck, 0).expect(ready).send(opWait, 0).expect(ready)
	r.send([]byte(greeting)).inStep()
	assert.Empty(t, p.log.String())
}

func TestAdd(t *testing.T) {
	p := start(t)
	r := p.raw()
	r.send(opAdd, "/n", 5).expect(5).send(opAdd, "/n", -12).expect(-7).send(opGet, "/n").expect("-7")
	for text, want := range map[string]int{"  7": 8, "+7": 8, "007": 8, "12abc": 13, "1.9": 2, "0x10": 1, "9223372036854775807": math.MinInt64} {
		r.send(opSet, "/n", text).send(opAdd, "/n", 1).expect(want)
	}
	for _, text := range []string{"", "abc", "99999999999999999999"} {
		p.raw().send(opSet, "/n", text).send(opAdd, "/n", 1).expectClosed()
		p.raw().send(opBarrier, "/n", 1).expectClosed()
		r.send(opGet, "/n").expect(text)
	}
	assert.Equal(t, 6, strings.Count(p.log.String(), "because a write failed"))
}

func TestCompareSetLogsOnlyWhatIsNew(t *testing.T) {
	p := start(t)
	r := p.raw()
	r.send(opCompareSet, "/k", "stale", "x").expect("stale").send(opCheck, 1, "/k").expect(notReady)
	r.send(opCompareSet, "/k", "", "the old value").expect("the old value")
	r.send(opCompareSet, "/k", "stale", "x").expect("the old value")
	r.send(opCompareSet, "/k", "", "x").expect("the old value")
	r.send(opCompareSet, "/k", "the old value", "").expect("")
	r.send(opCompareSet, "/k", "", "last").expect("last")

	writes := p.store.seen()
	require.Len(t, writes, 3, "only the swaps that could succeed")
	encoded, err := writes[1].MarshalVT()
	require.NoError(t, err)
	assert.NotContains(t, string(encoded), "the old value")
}

func TestCompareSetLosesARaceAfterItsRead(t *testing.T) {
	p := start(t)
	r := p.raw()
	for rival, want := range map[string]string{"other": "other", "old": "new"} {
		r.send(opSet, "/k", "old").inStep()
		writes, release := len(p.store.seen()), p.store.hold()
		r.send(opCompareSet, "/k", "old", "new")
		p.eventually("the swap has started", func() bool { return len(p.store.seen()) > writes })
		_, err := p.store.Do(t.Context(), ops.Batch(ops.Put([]byte("/k"), []byte(rival), 0)))
		require.NoError(t, err)
		release()
		r.expect(want).send(opGet, "/k").expect(want)
	}
}

func TestQueues(t *testing.T) {
	p := start(t)
	r := p.raw()
	r.send(opQueuePop, "/q").expect(0)
	r.send(opQueuePush, "/q", "a").send(opQueuePush, "/q", "").send(opQueueLen, "/q").expect(2)
	r.send(opCheck, 1, "/q").expect(ready).send(opWait, 1, "/q").expect(ready)
	r.send(opGetNumKeys).expect(0).send(opDeleteKey, "/q").expect(0)
	r.send(opQueuePop, "/q").expect(2, "a").send(opQueuePop, "/q").expect(1, "")
	r.send(opCheck, 1, "/q").expect(notReady)

	oldest := p.raw().send(opWait, 1, "/q")
	p.waitBlocked(1)
	next := p.raw().send(opWait, 1, "/q")
	p.waitBlocked(2)
	r.send(opQueuePush, "/q", "b").inStep()
	oldest.expect(ready).send(opQueuePop, "/q").expect(1, "b")
	next.stillParked()
}

func TestWait(t *testing.T) {
	p := start(t)
	writer := p.raw()
	waiter := p.raw().send(opWait, 2, "/a", "/b")
	assert.Equal(t, "here", p.waitBlocked(2)[0].GetWaiter())
	writer.send(opSet, "/a", "1").send(opDeleteKey, "/a").expect(1).send(opSet, "/b", "2")
	waiter.expect(ready)

	t.Log("a cancel that crossed the wake-up, and one with no wait")
	waiter.send(opCancelWait).expect(cancelled).send(opCancelWait).expect(cancelled).inStep()

	t.Log("a failed swap wakes nobody, and a cancelled wait is never answered")
	waiter.send(opWait, 1, "/c")
	p.waitBlocked(1)
	writer.send(opCompareSet, "/c", "x", "y").expect("x")
	waiter.stillParked()
	writer.send(opSet, "/c", "3").inStep()
	waiter.inStep()

	t.Log("a command behind a wait keeps its place")
	waiter.send(opWait, 1, "/d", opGet, "/d")
	p.waitBlocked(1)
	writer.send(opSet, "/d", "4")
	waiter.expect(ready, "4")

	t.Log("a client that leaves takes its wait along")
	waiter.send(opWait, 1, "/e")
	p.waitBlocked(1)
	require.NoError(t, waiter.Close())
	p.waitBlocked(0)
}

// distantListener gives connections that seem to come from another host.
type distantListener struct{ net.Listener }

type distantConn struct{ net.Conn }

func (l distantListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	return distantConn{socket}, err
}

func (distantConn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 7), Port: 1} }

func TestARemoteClientWaitsUnderItsOwnAddress(t *testing.T) {
	p := serveOn(t, distantListener{listen(t)}, membertest.Start(t, 1).Client())
	p.raw().send(opWait, 1, "/k")
	p.raw().send(opBarrier, "/b", 2)
	for _, blocked := range p.waitBlocked(2) {
		assert.Equal(t, "192.0.2.7", blocked.GetWaiter())
	}
}

func TestNamespacesAreIsolated(t *testing.T) {
	store := membertest.Start(t, 1).Client()
	one, ten := serve(t, store.WithPrefix("job1")).raw(), serve(t, store.WithPrefix("job10")).raw()
	ten.send(opSet, "/k", "v").send(opQueuePush, "/q", "v").send(opAdd, "init/", 1).expect(1)
	one.send(opGetNumKeys).expect(0).send(opListKeys).expect(0).send(opQueueLen, "/q").expect(0)
	one.send(opAdd, "init/", 1).expect(1)
}

func TestLargestCommands(t *testing.T) {
	c := start(t).dial()
	keys := []string{strings.Repeat("k", maxKeyBytes-len("/")), "b", "c", "d"}
	var values [][]byte
	for i := range keys {
		values = append(values, bytes.Repeat([]byte{byte(i)}, maxValueBytes))
	}
	require.Greater(t, len(keys)*maxValueBytes, request.MaxBytes, "more than one request holds")
	require.NoError(t, c.MultiSet(keys, values))
	got, err := c.MultiGet(keys...)
	require.NoError(t, err)
	assert.True(t, slices.EqualFunc(values, got, bytes.Equal))

	present, err := c.Check(slices.Repeat([]string{"b"}, maxKeys)...)
	require.NoError(t, err)
	assert.True(t, present)
}

func TestEachPartOfAMultiSetFitsARequest(t *testing.T) {
	for _, size := range []int{0, atomicSetBytes/maxKeys - 1, maxKeyBytes / 8} {
		cmd := &command{op: opMultiSet, keys: slices.Repeat([][]byte{{'k'}}, maxKeys), values: slices.Repeat([][]byte{make([]byte, size)}, maxKeys)}
		puts := 0
		for _, part := range unansweredWrites(cmd) {
			part.Prefix = make([]byte, request.MaxKeyBytes-maxKeyBytes)
			require.LessOrEqual(t, part.SizeVT(), request.MaxBytes)
			part.Prefix = part.Prefix[:request.MaxPrefixCopiesBytes/maxKeys]
			require.Nil(t, request.Validate(part))
			puts += len(part.GetTxn().GetSuccess())
		}
		assert.Equal(t, maxKeys, puts)
	}
}

func TestConcurrentSwapsLoseNoUpdate(t *testing.T) {
	const clients, each = 4, 10
	p := start(t)
	var group errgroup.Group
	for id := range clients {
		c := p.dial()
		group.Go(func() (err error) {
			var seen []byte
			for won := 0; won < each && err == nil; {
				mine := slices.Concat(seen, []byte(strconv.Itoa(id)))
				if seen, err = c.CompareSet("k", seen, mine); bytes.Equal(seen, mine) {
					won++
				}
			}
			return err
		})
	}
	require.NoError(t, group.Wait())
	for id := range clients {
		assert.Equal(t, each, strings.Count(p.value("/k"), strconv.Itoa(id)))
	}
}
