// Package snapfile is the snapshot format:
//
//	"MUSTSNAP", u32 format version
//	for each record: u32 length, the encoded logpb.Record, u32 checksum
//	u32 zero, u32 checksum
//
// Integers are big-endian. Each checksum is the CRC-32C of all preceding bytes except earlier checksums, so a lost or
// moved record is detected too.
package snapfile

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"iter"
	"slices"

	"google.golang.org/protobuf/proto"

	logpb "github.com/muster/muster/proto/muster/log/v1"
)

const (
	magic       = "MUSTSNAP"
	bufferBytes = 256 << 10
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Write streams records to w, as a snapshot of the given format.
func Write(w io.Writer, version uint32, records iter.Seq[*logpb.Record]) error {
	out := bufio.NewWriterSize(w, bufferBytes)
	var checksum uint32
	// chunk collects the bytes up to the next checksum.
	chunk := binary.BigEndian.AppendUint32([]byte(magic), version)
	emit := func(record *logpb.Record) error {
		var err error
		if chunk, err = appendRecord(chunk, record); err != nil {
			return err
		}
		checksum = crc32.Update(checksum, castagnoli, chunk)
		_, err = out.Write(binary.BigEndian.AppendUint32(chunk, checksum))
		chunk = chunk[:0]
		return err
	}
	for record := range records {
		if err := emit(record); err != nil {
			return err
		}
	}
	if err := emit(&logpb.Record{}); err != nil {
		return err
	}
	return out.Flush()
}

func appendRecord(chunk []byte, record *logpb.Record) ([]byte, error) {
	// Jobs have maps, whose entries the fast encoder writes in any order.
	if record.GetJob() != nil || record.GetResult().GetResponse().GetJobs() != nil {
		encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(record)
		return append(binary.BigEndian.AppendUint32(chunk, uint32(len(encoded))), encoded...), err
	}
	size := record.SizeVT()
	chunk = binary.BigEndian.AppendUint32(chunk, uint32(size))
	chunk = slices.Grow(chunk, size)[:len(chunk)+size]
	_, err := record.MarshalToSizedBufferVT(chunk)
	return chunk, err
}

// Read passes each record to load after verifying its checksum. It rejects a format above maxVersion.
func Read(r io.Reader, maxVersion uint32, load func(*logpb.Record) error) error {
	in := reader{source: bufio.NewReaderSize(r, bufferBytes)}
	head, err := in.take(len(magic) + 4)
	if err != nil || string(head[:len(magic)]) != magic {
		return errors.New("not a muster snapshot")
	}
	if found := binary.BigEndian.Uint32(head[len(magic):]); found < 1 || found > maxVersion {
		return fmt.Errorf("the snapshot has format %d and this version of muster reads formats 1 to %d; upgrade muster",
			found, maxVersion)
	}
	for number := 1; ; number++ {
		record, err := in.record()
		if err == nil && record == nil {
			return nil
		}
		if err == nil {
			err = load(record)
		}
		if err != nil {
			return fmt.Errorf("the snapshot is damaged at record %d: %w", number, err)
		}
	}
}

type reader struct {
	source   *bufio.Reader
	buffer   bytes.Buffer
	checksum uint32
}

// take returns the next n bytes, valid until the next call. The buffer grows
// only as bytes arrive, so a damaged length allocates nothing.
func (r *reader) take(n int) ([]byte, error) {
	r.buffer.Reset()
	if _, err := r.buffer.ReadFrom(&io.LimitedReader{R: r.source, N: int64(n)}); err != nil {
		return nil, err
	}
	if r.buffer.Len() < n {
		return nil, io.ErrUnexpectedEOF
	}
	r.checksum = crc32.Update(r.checksum, castagnoli, r.buffer.Bytes())
	return r.buffer.Bytes(), nil
}

// record returns nil at the end marker.
func (r *reader) record() (*logpb.Record, error) {
	length, err := r.take(4)
	if err != nil {
		return nil, err
	}
	body, err := r.take(int(binary.BigEndian.Uint32(length)))
	if err != nil {
		return nil, err
	}
	var stored [4]byte
	if _, err := io.ReadFull(r.source, stored[:]); err != nil {
		return nil, io.ErrUnexpectedEOF
	}
	if binary.BigEndian.Uint32(stored[:]) != r.checksum {
		return nil, errors.New("wrong checksum")
	}
	if len(body) == 0 {
		return nil, nil
	}
	record := &logpb.Record{}
	return record, record.UnmarshalVT(body)
}
