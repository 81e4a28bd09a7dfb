package tcpstore

import (
	"bufio"
	"encoding/binary"
	"io"
	"sync"
)

// reply is some fixed bytes followed by length-prefixed strings. The protocol has no way to report an error.
type reply struct {
	head    []byte
	strings [][]byte
}

var (
	replyReady     = reply{head: []byte{0}}
	replyNotReady  = reply{head: []byte{1}}
	replyCancelled = reply{head: []byte{1}}
)

func numberReply(n int64, strings ...[]byte) reply {
	return reply{head: binary.LittleEndian.AppendUint64(nil, uint64(n)), strings: strings}
}

func stringsReply(strings ...[]byte) reply { return reply{strings: strings} }

// writeBuffers are shared, so that an idle connection holds none.
var writeBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 16<<10) }}

func (r reply) writeTo(w io.Writer) error {
	out := writeBuffers.Get().(*bufio.Writer)
	defer writeBuffers.Put(out)
	out.Reset(w)
	// Flush returns the first error of any write.
	_, _ = out.Write(r.head)
	for _, s := range r.strings {
		_, _ = out.Write(binary.LittleEndian.AppendUint64(out.AvailableBuffer(), uint64(len(s))))
		_, _ = out.Write(s)
	}
	return out.Flush()
}
