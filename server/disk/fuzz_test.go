package disk

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
)

func FuzzRecord(f *testing.F) {
	for _, value := range []any{manifest{testIdentity, WAL}, votes{Numbers: map[string]uint64{"CurrentTerm": 9}, HighWater: 4}, uint32(7)} {
		record := encodeRecord(value)
		f.Add(record[:len(record)-recordTrailerLen])
	}
	f.Add([]byte("muster format 2\n{}\n"))
	f.Add([]byte("muster format 1\nnull\n"))
	f.Fuzz(func(t *testing.T, content []byte) {
		for _, value := range []any{&manifest{}, &votes{}, new(uint32)} {
			_ = decodeRecord(content, value)
			record := appendTrailer(bytes.Clone(content))
			if decodeRecord(record, value) != nil {
				continue
			}
			require.NoError(t, decodeRecord(encodeRecord(value), value))
			record[len(content)/2] ^= 1
			require.ErrorIs(t, decodeRecord(record, value), errChecksum)
		}
	})
}

func FuzzEntrySeal(f *testing.F) {
	f.Add(uint64(1), []byte("data"), []byte{})
	f.Add(uint64(1), []byte{}, seal(raft.Log{Index: 1}, entryVersion).Extensions)
	f.Fuzz(func(t *testing.T, index uint64, data, extensions []byte) {
		entry := raft.Log{Index: index, Data: data, Extensions: extensions}
		unchecked := entry
		_ = unseal(index, &unchecked)

		stored := seal(entry, entryVersion)
		require.NoError(t, unseal(index, stored))
		require.Equal(t, string(extensions), string(stored.Extensions))
		require.Error(t, unseal(index+1, seal(entry, entryVersion)))
	})
}

// Whatever the check lets through, Bolt must be able to read and write.
func FuzzBoltFile(f *testing.F) {
	path := filepath.Join(f.TempDir(), voteFile)
	require.NoError(f, createVotes(path))
	intact, err := os.ReadFile(path)
	require.NoError(f, err)
	for page := 0; page < len(intact); page += os.Getpagesize() {
		for _, field := range []int{8, 10, 12, 16, 20} {
			f.Add(uint32(page+field), []byte{1, 1})
		}
	}
	f.Fuzz(func(t *testing.T, offset uint32, patch []byte) {
		damaged := bytes.Clone(intact)
		copy(damaged[int(offset)%len(damaged):], patch)
		require.NoError(t, os.WriteFile(path, damaged, 0o600))
		store, err := openVotes(path, func(err error) error { return err })
		if err != nil {
			require.ErrorIs(t, err, ErrDamaged)
			return
		}
		require.NoError(t, store.SetUint64(currentTermKey, 1))
		require.NoError(t, store.close())
	})
}
