package disk

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/hashicorp/raft"
)

// MaxEntryBytes bounds an entry's data. raft-wal writes an entry of over 64 MiB but cannot read it back.
const MaxEntryBytes = 32 << 20

// The checksum (four bytes) and the format version (one byte) are stored as a prefix of the entry's Extensions, so that
// Data is never copied. Every future version must keep both, and what the checksum covers.
const (
	entryVersion = 1
	checksumLen  = 4
	sealLen      = checksumLen + 1
)

func entryChecksum(stored *raft.Log) uint32 {
	var header [21]byte
	binary.LittleEndian.PutUint64(header[0:], stored.Index)
	binary.LittleEndian.PutUint64(header[8:], stored.Term)
	binary.LittleEndian.PutUint32(header[16:], uint32(len(stored.Data)))
	header[20] = byte(stored.Type)
	sum := crc32.Checksum(header[:], castagnoli)
	sum = crc32.Update(sum, castagnoli, stored.Data)
	return crc32.Update(sum, castagnoli, stored.Extensions[checksumLen:])
}

// seal returns the entry in its stored form, with the checksum and version.
func seal(entry raft.Log, version byte) *raft.Log {
	entry.Extensions = append([]byte{checksumLen: version}, entry.Extensions...)
	binary.LittleEndian.PutUint32(entry.Extensions, entryChecksum(&entry))
	return &entry
}

// unseal verifies the stored entry that was read for index, and restores it to the form that was passed to seal.
func unseal(index uint64, stored *raft.Log) error {
	if len(stored.Extensions) < sealLen || binary.LittleEndian.Uint32(stored.Extensions) != entryChecksum(stored) {
		return errChecksum
	}
	if version := int(stored.Extensions[checksumLen]); version > entryVersion {
		return newerFormat(version, entryVersion)
	}
	if stored.Index != index {
		return fmt.Errorf("entry %d is in its place", stored.Index)
	}
	stored.Extensions = append([]byte(nil), stored.Extensions[sealLen:]...)
	return nil
}
