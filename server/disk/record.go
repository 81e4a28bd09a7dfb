package disk

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
)

// formatVersion is the version of the directory's layout and records. Log entries have their own version.
const formatVersion = 1

var (
	castagnoli  = crc32.MakeTable(crc32.Castagnoli)
	errChecksum = errors.New("the checksum does not match")
)

// A record is JSON between a version line and a checksum line:
//
//	muster format 1
//	{"cluster_id":...}
//	crc32c 5d1c03aa
//
// Every future version must keep those two lines, so that a newer record can be distinguished from a damaged one.
const (
	recordHeader     = "muster format %d\n"
	recordTrailer    = "crc32c %08x\n"
	recordTrailerLen = len("crc32c 00000000\n")
)

func encodeRecord(value any) []byte {
	body, _ := json.Marshal(value) // records hold only numbers, strings and bytes, which always encode
	return appendTrailer(fmt.Appendf(nil, recordHeader+"%s\n", formatVersion, body))
}

func appendTrailer(content []byte) []byte {
	return fmt.Appendf(content, recordTrailer, crc32.Checksum(content, castagnoli))
}

func decodeRecord(record []byte, value any) error {
	content := record[:max(0, len(record)-recordTrailerLen)]
	if !bytes.Equal(record, appendTrailer(bytes.Clone(content))) {
		return errChecksum
	}
	reader := bytes.NewReader(content)
	var version int
	if _, err := fmt.Fscanf(reader, recordHeader, &version); err != nil {
		return fmt.Errorf("no format version: %w", err)
	}
	if version > formatVersion {
		return newerFormat(version, formatVersion)
	}
	return json.NewDecoder(reader).Decode(value)
}

func newerFormat(found, known int) error {
	return fmt.Errorf("%w (format %d, and this build reads up to %d)", ErrNewerFormat, found, known)
}
