package tcpstore

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// wire encodes an opcode as a byte, an int as a u64, and a string after its
// length. A byte slice goes as it is.
func wire(parts ...any) []byte {
	var out []byte
	for _, part := range parts {
		switch part := part.(type) {
		case opcode:
			out = append(out, byte(part))
		case int:
			out = binary.LittleEndian.AppendUint64(out, uint64(part))
		case string:
			out = append(append(out, wire(len(part))...), part...)
		default:
			out = append(out, part.([]byte)...)
		}
	}
	return out
}

// samples has one well-formed command of each kind, in opcode order.
var samples = [][]byte{
	[]byte(greeting),
	wire(opSet, "k", "v"),
	wire(opCompareSet, "k", "old", "new"),
	wire(opGet, "k"),
	wire(opAdd, "k", -1),
	wire(opCheck, 2, "a", "b"),
	wire(opWait, 0),
	wire(opGetNumKeys),
	wire(opDeleteKey, "k"),
	wire(opAppend, "k", ""),
	wire(opMultiGet, 1, "k"),
	wire(opMultiSet, 2, "a", "1", "b", "2"),
	wire(opCancelWait),
	wire(opPing, []byte("abcd")),
	wire(opQueuePush, "q", strings.Repeat("x", maxKeyBytes+1)),
	wire(opQueuePop, "q"),
	wire(opQueueLen, "q"),
	wire(opListKeys),
	wire(opBarrier, "k", 3),
}

func encode(cmd *command) []byte {
	out, values := wire(cmd.op), cmd.values
	for _, f := range layouts[cmd.op].fields {
		switch f {
		case fieldKey:
			out = wire(out, string(cmd.keys[0]))
		case fieldValue:
			out, values = wire(out, string(values[0])), values[1:]
		case fieldKeys, fieldPairs:
			out = wire(out, len(cmd.keys))
			for i, key := range cmd.keys {
				if out = append(out, wire(string(key))...); f == fieldPairs {
					out = append(out, wire(string(values[i]))...)
				}
			}
		case fieldNumber:
			out = wire(out, int(cmd.number))
		case fieldWord:
			out = wire(out, cmd.word)
		}
	}
	return out
}

func decode(input []byte) (*command, error) {
	return readCommand(bufio.NewReader(bytes.NewReader(input)), func() {})
}

func TestCommandsArriveByteByByte(t *testing.T) {
	require.Len(t, samples, 19)
	in := bufio.NewReader(iotest.OneByteReader(bytes.NewReader(slices.Concat(samples...))))
	for op, sample := range samples {
		cmd, err := readCommand(in, func() {})
		require.NoError(t, err)
		assert.EqualValues(t, op, cmd.op)
		assert.Equal(t, sample, encode(cmd))
	}
	_, err := readCommand(in, func() {})
	assert.Equal(t, io.EOF, err)
}

func TestHalfACommandIsNoCommand(t *testing.T) {
	for _, sample := range samples {
		for n := 1; n < len(sample); n += 1 + n/64 {
			_, err := decode(sample[:n])
			require.ErrorIs(t, err, io.ErrUnexpectedEOF, "%q", sample[:n])
		}
	}
}

func TestClaimedLengthsAllocateNothing(t *testing.T) {
	for _, c := range []struct {
		input []byte
		want  string
	}{
		{wire(opGet, 1<<60), "GET: a key's size in bytes is 1152921504606846976, over the limit of 8192"},
		{wire(opSet, "k", -1), `SET "k": a value's size in bytes is 18446744073709551615, over the limit of 8388608`},
		{wire(opSet, "k", maxValueBytes+1), "over the limit of 8388608"},
		{wire(opWait, maxKeys+1), "the number of keys is 131073, over the limit of 131072"},
		{wire(opSet, "k", maxValueBytes, []byte("only this")), "unexpected EOF"},
		{wire(opMultiSet, maxKeys, "k", "v"), "unexpected EOF"},
		{wire(opValidate, []byte("1234")), "wrong magic number"},
		{[]byte{19}, "19 is not a known TCPStore operation"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := decode(c.input)
		runtime.ReadMemStats(&after)
		require.ErrorContains(t, err, c.want)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(256<<10), c.want)
	}
}

func TestOneCommandIsBounded(t *testing.T) {
	const pairs = maxCommandBytes / maxValueBytes // the keys tip it over
	pair := wire("k", strings.Repeat("v", maxValueBytes))
	parts := []io.Reader{bytes.NewReader(wire(opMultiSet, pairs))}
	for range pairs {
		parts = append(parts, bytes.NewReader(pair))
	}
	_, err := readCommand(bufio.NewReader(io.MultiReader(parts...)), func() {})
	require.ErrorContains(t, err, "over the limit of 134217728 bytes in all")
}

// FuzzReadCommand checks that whatever is accepted was read exactly: it encodes
// to the very bytes that were consumed.
func FuzzReadCommand(f *testing.F) {
	for _, sample := range samples {
		f.Add(sample[:min(len(sample), 64)])
	}
	f.Add(slices.Concat(samples[:14]...))
	f.Fuzz(func(t *testing.T, input []byte) {
		source := bytes.NewReader(input)
		in := bufio.NewReaderSize(source, 16)
		for start := 0; ; {
			cmd, err := readCommand(in, func() {})
			if err != nil {
				require.Equal(t, start == len(input), err == io.EOF, "%v", err) //nolint:errorlint // a wrapped EOF would be a fault
				return
			}
			end := len(input) - source.Len() - in.Buffered()
			require.Equal(t, input[start:end], encode(cmd), "%v", cmd)
			start = end
		}
	})
}

func TestALargeCommandWaitsForMemoryOnceAndBeforeItIsRead(t *testing.T) {
	for valueBytes, want := range map[int]int{100: 0, 1 << 20: 1} {
		input := binary.LittleEndian.AppendUint64([]byte{byte(opCompareSet)}, 0)
		for range 2 {
			input = append(binary.LittleEndian.AppendUint64(input, uint64(valueBytes)), make([]byte, valueBytes)...)
		}
		unread, waits := bytes.NewReader(input), 0
		_, err := readCommand(bufio.NewReader(unread), func() {
			waits++
			require.Greater(t, unread.Len(), valueBytes)
		})
		require.NoError(t, err)
		require.Equal(t, want, waits)
	}
}
