package codepack

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCheckingKeepsNoHeadersInMemory(t *testing.T) {
	const entries, headerBytes = 32, 512 << 10
	var archive bytes.Buffer
	zipped := gzip.NewWriter(&archive)
	w := tar.NewWriter(zipped)
	for i := range entries {
		require.NoError(t, w.WriteHeader(&tar.Header{
			Typeflag: tar.TypeReg, Name: fmt.Sprint("größe", i),
			PAXRecords: map[string]string{"comment": strings.Repeat("x", headerBytes)},
		}))
	}
	require.NoError(t, errors.Join(w.Close(), zipped.Close()))

	var heap []int64
	require.NoError(t, scan(&archive, func(*tar.Header, io.Reader) error {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		heap = append(heap, int64(stats.HeapAlloc))
		return nil
	}))
	assert.Less(t, heap[entries-1]-heap[0], int64(entries*headerBytes/4))
}
