package tcpstore

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/muster/muster/internal/api/request"
)

// The first three limits are those of PyTorch's own server.
const (
	maxKeyBytes   = 8192
	maxValueBytes = request.MaxValueBytes
	maxKeys       = 1 << 17
	// maxCommandBytes bounds the keys and values of one command together.
	maxCommandBytes = 128 << 20
)

// greeting is a VALIDATE command, with which every connection must begin.
const greeting = "\x00\xce\xf7\x85\x3c"

type opcode byte

const (
	opValidate opcode = iota
	opSet
	opCompareSet
	opGet
	opAdd
	opCheck
	opWait
	opGetNumKeys
	opDeleteKey
	opAppend
	opMultiGet
	opMultiSet
	opCancelWait
	opPing
	opQueuePush
	opQueuePop
	opQueueLen
	opListKeys
	opBarrier
)

type field int

const (
	fieldKey    field = iota // a u64 length, then that many bytes
	fieldValue               // the same
	fieldKeys                // a u64 count, then that many keys
	fieldPairs               // a u64 count, then that many keys, each with a value
	fieldNumber              // an i64
	fieldWord                // four bytes
)

// layouts gives what follows each opcode. Integers are little-endian.
var layouts = [...]struct {
	name   string
	fields []field
}{
	opValidate:   {"VALIDATE", []field{fieldWord}},
	opSet:        {"SET", []field{fieldKey, fieldValue}},
	opCompareSet: {"COMPARE_SET", []field{fieldKey, fieldValue, fieldValue}},
	opGet:        {"GET", []field{fieldKey}},
	opAdd:        {"ADD", []field{fieldKey, fieldNumber}},
	opCheck:      {"CHECK", []field{fieldKeys}},
	opWait:       {"WAIT", []field{fieldKeys}},
	opGetNumKeys: {"GETNUMKEYS", nil},
	opDeleteKey:  {"DELETE_KEY", []field{fieldKey}},
	opAppend:     {"APPEND", []field{fieldKey, fieldValue}},
	opMultiGet:   {"MULTI_GET", []field{fieldKeys}},
	opMultiSet:   {"MULTI_SET", []field{fieldPairs}},
	opCancelWait: {"CANCEL_WAIT", nil},
	opPing:       {"PING", []field{fieldWord}},
	opQueuePush:  {"QUEUE_PUSH", []field{fieldKey, fieldValue}},
	opQueuePop:   {"QUEUE_POP", []field{fieldKey}},
	opQueueLen:   {"QUEUE_LEN", []field{fieldKey}},
	opListKeys:   {"LIST_KEYS", nil},
	opBarrier:    {"BARRIER", []field{fieldKey, fieldNumber}},
}

// command is one whole request from a client.
type command struct {
	op           opcode
	keys, values [][]byte
	number       int64
	word         []byte
	size         int // of the keys and values
}

// String names the command in the log.
func (c *command) String() string {
	name := layouts[c.op].name
	switch len(c.keys) {
	case 0:
		return name
	case 1:
		return fmt.Sprintf("%s %.100q", name, c.keys[0])
	default:
		return fmt.Sprintf("%s %.100q and %d more", name, c.keys[0], len(c.keys)-1)
	}
}

// readGreeting returns io.EOF if the peer disconnected without sending anything.
func readGreeting(in *bufio.Reader) error {
	got := make([]byte, len(greeting))
	if _, err := io.ReadFull(in, got); err != nil {
		return err
	}
	if string(got) != greeting {
		return fmt.Errorf("it began with %q, so it is not a TCPStore client of PyTorch 2.3 or later", got)
	}
	return nil
}

// readCommand returns io.EOF if the input ends between two commands. It calls beforeLarge once,
// before it reads more of a command than fits in a key. So a command that has to wait holds little.
func readCommand(in *bufio.Reader, beforeLarge func()) (*command, error) {
	op, err := in.ReadByte()
	if err != nil {
		return nil, err
	}
	if int(op) >= len(layouts) {
		return nil, fmt.Errorf("%d is not a known TCPStore operation", op)
	}
	d := decoder{in: in, beforeLarge: beforeLarge, command: &command{op: opcode(op)}}
	for _, f := range layouts[op].fields {
		d.field(f)
	}
	switch {
	case errors.Is(d.err, io.EOF):
		d.err = io.ErrUnexpectedEOF
	case d.err == nil && d.op == opValidate && !bytes.Equal(d.word, []byte(greeting[1:])):
		d.err = fmt.Errorf("%x is the wrong magic number", d.word)
	}
	if d.err != nil {
		return nil, fmt.Errorf("%v: %w", d.command, d.err)
	}
	return d.command, nil
}

// decoder fills in a command. After its first error it reads nothing more.
type decoder struct {
	*command
	in          *bufio.Reader
	err         error
	beforeLarge func()
}

func (d *decoder) field(f field) {
	switch f {
	case fieldKey:
		d.keys = d.appendString(d.keys, "a key's size in bytes", maxKeyBytes)
	case fieldValue:
		d.values = d.appendString(d.values, "a value's size in bytes", maxValueBytes)
	case fieldKeys, fieldPairs:
		for n := d.length("the number of keys", maxKeys); n > 0 && d.err == nil; n-- {
			d.field(fieldKey)
			if f == fieldPairs {
				d.field(fieldValue)
			}
		}
	case fieldNumber:
		d.number = int64(d.uint64())
	case fieldWord:
		d.word = d.bytes(4)
	}
}

func (d *decoder) appendString(list [][]byte, what string, limit int) [][]byte {
	n := d.length(what, limit)
	if d.size += n; d.size > maxCommandBytes && d.err == nil {
		d.err = fmt.Errorf("its keys and values are over the limit of %d bytes in all", maxCommandBytes)
	}
	if d.err == nil && d.size > maxKeyBytes && d.size-n <= maxKeyBytes {
		d.beforeLarge()
	}
	if s := d.bytes(n); d.err == nil {
		return append(list, s)
	}
	return list
}

func (d *decoder) length(what string, limit int) int {
	n := d.uint64()
	if n > uint64(limit) {
		d.err = fmt.Errorf("%s is %d, over the limit of %d", what, n, limit)
		return 0
	}
	return int(n)
}

func (d *decoder) uint64() uint64 {
	if d.err != nil {
		return 0
	}
	var raw []byte
	if raw, d.err = d.in.Peek(8); d.err != nil {
		return 0
	}
	n := binary.LittleEndian.Uint64(raw)
	_, d.err = d.in.Discard(8)
	return n
}

// bytes reads n bytes. It allocates a short string at once, but grows a long one only as its bytes arrive.
func (d *decoder) bytes(n int) (s []byte) {
	switch {
	case d.err != nil:
	case n <= maxKeyBytes:
		s = make([]byte, n)
		_, d.err = io.ReadFull(d.in, s)
	default:
		if s, d.err = io.ReadAll(io.LimitReader(d.in, int64(n))); d.err == nil && len(s) < n {
			d.err = io.ErrUnexpectedEOF
		}
	}
	return s
}
