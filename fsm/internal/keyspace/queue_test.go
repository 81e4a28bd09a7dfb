package keyspace

import (
	"runtime"
	"testing"
	"weak"

	"github.com/stretchr/testify/require"
)

func TestPoppedItemsAreFreedButAFrozenViewKeepsThem(t *testing.T) {
	const count = 100
	s := New()
	var items []weak.Pointer[byte]
	for i := range count {
		item := make([]byte, 1<<10)
		item[0] = byte(i)
		items = append(items, weak.Make(&item[0]))
		s.Push("q", item)
	}
	s.Commit()
	frozen := s.Freeze()
	s.Pop("q")
	s.Rollback()
	for i := range count - 1 {
		item, _ := s.Pop("q")
		s.Commit()
		require.EqualValues(t, i, item[0])
	}
	kept, _ := frozen.queues.Get("q")
	require.Len(t, kept, count)
	for i, item := range kept {
		require.EqualValues(t, i, item[0])
	}

	runtime.GC()
	for i, item := range items[:count-1] {
		require.True(t, item.Value() == nil, "item %d is still alive", i)
	}
	last, _ := s.Pop("q")
	s.Commit()
	require.EqualValues(t, count-1, last[0])
	require.Empty(t, s.poppedBytes)
}
