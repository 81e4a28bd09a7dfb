package disk

import (
	"bytes"
	"flag"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const timeout = 30 * time.Second

func TestFlippedEntryIsRefused(t *testing.T) {
	eachLogStore(t, func(t *testing.T, s *Store) {
		appendEntries(t, s, 1, 5, 2)
		appendEntries(t, s, 6, 9, 2)
		crash(t, s)
		flip(t, logFile(t, s), payload(3, 2))
		requireRefused(t, s.dir, ErrDamaged, "log entry 3: the checksum")
	})
}

func TestDamageWhileRunningFailsTheMember(t *testing.T) {
	eachLogStore(t, func(t *testing.T, s *Store) {
		appendEntries(t, s, 1, cacheEntries+1, 2)
		requireEntries(t, s, 1, 1, 2)
		require.Empty(t, s.Failed())
		flip(t, logFile(t, s), payload(1, 2))
		require.ErrorIs(t, s.Log.GetLog(1, &raft.Log{}), ErrDamaged)
		require.ErrorContains(t, <-s.Failed(), s.dir+": damaged: log entry 1")
	})
}

func TestSealCoversEveryField(t *testing.T) {
	entry := raft.Log{Index: 4, Term: 2, Type: raft.LogConfiguration, Data: []byte("data"), Extensions: []byte("more")}
	stored := seal(entry, entryVersion)
	require.NoError(t, unseal(4, stored))
	require.Equal(t, entry, *stored)
	require.ErrorContains(t, unseal(5, seal(entry, entryVersion)), "entry 4 is in its place")
	require.ErrorIs(t, unseal(4, seal(entry, entryVersion+1)), ErrNewerFormat)

	for field, damage := range map[string]func(*raft.Log){
		"index":      func(e *raft.Log) { e.Index++ },
		"term":       func(e *raft.Log) { e.Term++ },
		"type":       func(e *raft.Log) { e.Type++ },
		"data":       func(e *raft.Log) { e.Data = e.Data[1:] },
		"version":    func(e *raft.Log) { e.Extensions[checksumLen]++ },
		"extensions": func(e *raft.Log) { e.Extensions[sealLen]++ },
		"seal":       func(e *raft.Log) { e.Extensions = nil },
	} {
		stored := seal(entry, entryVersion)
		damage(stored)
		require.ErrorIs(t, unseal(stored.Index, stored), errChecksum, field)
	}
}

func TestTruncatedLogIsRefused(t *testing.T) {
	eachLogStore(t, func(t *testing.T, s *Store) {
		appendEntries(t, s, 1, 500, 2)
		appendEntries(t, s, 501, 1000, 2)
		require.Eventually(t, func() bool { return s.votes.read().HighWater == 1000 }, timeout, 10*time.Millisecond)
		crash(t, s)
		path := logFile(t, s)
		require.NoError(t, os.Truncate(path, int64(bytes.Index(head(t, path), payload(900, 2)))))
		requireRefused(t, s.dir, ErrDamaged, "log")
	})
}

func TestTornAppendPastTheMarkIsDropped(t *testing.T) {
	s := newStore(t, WAL)
	appendEntries(t, s, 1, 5, 2)
	s = reopen(t, s)
	crashAfter(t, s, func() { appendEntries(t, s, 6, 9, 2) })
	flip(t, logFile(t, s), payload(7, 2))

	s = reopen(t, s)
	requireBounds(t, s, 1, 5)
	appendEntries(t, s, 6, 6, 3)
	requireEntries(t, reopen(t, s), 6, 6, 3)
}

// Whatever byte is hit, Open refuses the directory or gives back every entry.
func TestNoFlippedByteLosesAnEntry(t *testing.T) {
	eachLogStore(t, func(t *testing.T, s *Store) {
		const entries = 120 // enough for Bolt to need a branch page
		appendEntries(t, s, 1, entries/2, 2)
		appendEntries(t, s, entries/2+1, entries, 2)
		require.NoError(t, s.Close())
		paths := []string{logFile(t, s), s.path(voteFile)}
		if meta := s.path(walDir, "wal-meta.db"); exists(meta) {
			paths = append(paths, meta)
		}
		intact := map[string][]byte{}
		for _, path := range paths {
			intact[path] = head(t, path)
			intact[path] = intact[path][:min(len(intact[path]), 64<<10)]
		}

		random := rand.New(rand.NewPCG(1, 2))
		for round := range *flipRounds {
			path := paths[round%len(paths)]
			offset := random.IntN(len(intact[path]))
			for intact[path][offset] == 0 && offset%4096 > 64 { // most of each file is unused
				offset = random.IntN(len(intact[path]))
			}
			writeAt(t, path, offset, []byte{intact[path][offset] ^ 1<<random.IntN(8)})
			if opened, err := Open(Options{Dir: s.dir}); err != nil {
				require.ErrorIs(t, err, ErrDamaged, "byte %d of %s", offset, path)
			} else {
				requireBounds(t, opened, 1, entries)
				requireEntries(t, opened, 1, entries, 2)
				require.NoError(t, opened.Close())
			}
			for path, data := range intact {
				writeAt(t, path, 0, data)
			}
		}
		requireEntries(t, reopen(t, s), 1, entries, 2)
	})
}

var flipRounds = flag.Int("flips", 150, "how many bits TestNoFlippedByteLosesAnEntry tries")

func TestCutTailSurvivesACrash(t *testing.T) {
	eachLogStore(t, func(t *testing.T, s *Store) {
		appendEntries(t, s, 1, 20, 2)
		s = reopen(t, s)
		require.NoError(t, s.Log.DeleteRange(11, 20))
		require.ErrorIs(t, s.Log.GetLog(11, &raft.Log{}), raft.ErrLogNotFound)
		appendEntries(t, s, 11, 12, 3)
		requireEntries(t, s, 11, 12, 3)
		crash(t, s)

		s = reopen(t, s)
		requireBounds(t, s, 1, 12)
		requireEntries(t, s, 1, 10, 2)
		requireEntries(t, s, 11, 12, 3)
	})
}

func TestBadWritesChangeNothing(t *testing.T) {
	eachLogStore(t, func(t *testing.T, s *Store) {
		appendEntries(t, s, 1, 5, 2)
		require.ErrorContains(t, s.Log.DeleteRange(2, 3), "middle of the log")
		huge := make([]byte, MaxEntryBytes+1)
		require.ErrorContains(t, s.Log.StoreLog(&raft.Log{Index: 6, Term: 2, Data: huge}), "the limit is 33554432")
		requireBounds(t, s, 1, 5)
		require.Empty(t, s.Failed())

		require.NoError(t, s.Log.StoreLog(&raft.Log{Index: 6, Term: 2, Data: huge[1:]}))
		requireBounds(t, reopen(t, s), 1, 6)
	})
}

func TestGapFailsTheMember(t *testing.T) {
	eachLogStore(t, func(t *testing.T, s *Store) {
		appendEntries(t, s, 1, 5, 2)
		require.Error(t, s.Log.StoreLog(&raft.Log{Index: 7, Term: 2}))
		require.ErrorContains(t, <-s.Failed(), "7 cannot follow entry 5")
		requireBounds(t, reopen(t, s), 1, 5)
	})
}

// gatedLog ends each append with the error that it is sent.
type gatedLog struct {
	rawLog
	verdicts chan error
}

func (g gatedLog) StoreLogs([]*raft.Log) error { return <-g.verdicts }

func TestStalledThenFailedAppend(t *testing.T) {
	s := newStore(t, WAL)
	appendEntries(t, s, 1, 5, 2)
	require.Zero(t, s.AppendingFor())
	gate := gatedLog{s.log.raw, make(chan error)}
	s.log.raw = gate
	result := make(chan error)
	go func() { result <- s.Log.StoreLog(&raft.Log{Index: 6, Term: 2}) }()

	require.Eventually(t, func() bool { return s.AppendingFor() > 5*time.Millisecond }, timeout, time.Millisecond)
	requireEntries(t, s, 1, 5, 2) // readers do not wait for it
	gate.verdicts <- syscall.ENOSPC
	require.ErrorIs(t, <-result, syscall.ENOSPC)
	require.Zero(t, s.AppendingFor())
	require.ErrorIs(t, <-s.Failed(), syscall.ENOSPC)
	require.ErrorIs(t, s.Log.StoreLog(&raft.Log{Index: 6, Term: 2}), syscall.ENOSPC)
	requireBounds(t, s, 1, 5)
}

func TestReadsRacingWithDeletionsAreNotDamage(t *testing.T) {
	eachLogStore(t, func(t *testing.T, s *Store) {
		const entries = cacheEntries + 400
		appendEntries(t, s, 1, entries, 2)
		var done atomic.Bool
		var readers sync.WaitGroup
		readers.Go(func() {
			for !done.Load() {
				first, _ := s.Log.FirstIndex()
				if err := s.Log.GetLog(first, &raft.Log{}); err != nil {
					assert.ErrorIs(t, err, raft.ErrLogNotFound)
				}
			}
		})
		for index := uint64(10); index <= 400; index += 10 {
			assert.NoError(t, s.Log.DeleteRange(1, index))
		}
		assert.NoError(t, s.Log.DeleteRange(1, entries))
		done.Store(true)
		readers.Wait()
		require.Empty(t, s.Failed())
	})
}

func TestCacheIsBounded(t *testing.T) {
	var cache entryCache
	var entry raft.Log
	for index := uint64(1); index <= cacheEntries+10; index++ {
		cache.add(&raft.Log{Index: index, Data: []byte("x")})
	}
	require.False(t, cache.get(10, &entry))
	require.True(t, cache.get(11, &entry))
	require.EqualValues(t, 11, entry.Index)
	require.Equal(t, cacheEntries, cache.bytes)

	quarter := make([]byte, cacheBytes/4)
	for range 6 {
		cache.add(&raft.Log{Index: cache.end, Data: quarter})
	}
	require.EqualValues(t, 4, cache.end-cache.first)
	cache.keep(cache.first+1, cache.end-2)
	require.Equal(t, cacheBytes/2, cache.bytes)
	cache.keep(0, 0)
	require.Zero(t, cache.bytes)
	require.Zero(t, cache.ring)
}
