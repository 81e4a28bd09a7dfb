package keyspace

import (
	"bytes"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAVersionKeepsItsKeyAndValueAtEverySize(t *testing.T) {
	sizes := []int{0, 1, 7, 8, 9, maxInlineBytes - 1, maxInlineBytes, maxInlineBytes + 1, 1 << 16}
	for _, keyLen := range sizes {
		for _, valueLen := range sizes {
			key, value := strings.Repeat("k", keyLen), bytes.Repeat([]byte("v"), valueLen)
			v := newVersion(strings.Clone(key), bytes.Clone(value), 0)
			v.CreateRevision, v.ModRevision, v.Number = -1, -1, -1
			runtime.GC()
			require.Equal(t, key, v.Key())
			require.Equal(t, string(value), string(v.Value()))
			require.Equal(t, valueLen, cap(v.growable()), "an append must not write past the value")
		}
	}
}

func TestTheZeroVersionIsEmpty(t *testing.T) {
	var v Version
	require.Empty(t, v.Key())
	require.Empty(t, v.Value())
	require.Zero(t, v.Lease())
}
