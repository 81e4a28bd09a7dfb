package keyspace

import (
	"slices"
	"unsafe"

	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Version is one version of a key. It never changes once stored, and must not be copied, because it is the header of a
// larger allocation.
//
// A small key and value without a lease are stored inline, directly after the header. That makes one pointer-free
// object, which the garbage collector need not scan, instead of three. Any other Version is the first field of a
// spilled struct. The zero Version is valid.
type Version struct {
	_                           noCopy
	CreateRevision, ModRevision int64
	Number                      int64
	keyLen, valueLen            uint16
}

type spilled struct {
	Version
	lease int64
	key   string
	// Versions made by appends share one array. Only the current version may
	// use its spare capacity, so it is clipped before it leaves the package.
	value []byte
}

// noCopy makes "go vet" report a copy.
type noCopy struct{}

func (*noCopy) Lock()   {}
func (*noCopy) Unlock() {}

const (
	headBytes = int(unsafe.Offsetof(Version{}.valueLen) + unsafe.Sizeof(Version{}.valueLen))
	// maxInlineBytes also limits how much memory a retained Key string can keep alive.
	maxInlineBytes = 1 << 10
	// A keyLen of spilledLen marks a Version that is part of a spilled struct.
	spilledLen = maxInlineBytes + 1
)

// newVersion copies value.
func newVersion(key string, value []byte, lease int64) *Version {
	size := len(key) + len(value)
	if size > maxInlineBytes || lease != 0 {
		return newSpilled(key, slices.Clip(slices.Clone(value)), lease)
	}
	words := make([]int64, (headBytes+size+7)/8)
	v := (*Version)(unsafe.Pointer(unsafe.SliceData(words)))
	v.keyLen, v.valueLen = uint16(len(key)), uint16(len(value))
	body := v.body()
	copy(body[copy(body, key):], value)
	return v
}

// newSpilled shares value, and its spare capacity.
func newSpilled(key string, value []byte, lease int64) *Version {
	return &(&spilled{Version: Version{keyLen: spilledLen}, key: key, value: value, lease: lease}).Version
}

// probe returns a Version to use as the search key in the tree.
func probe(key string) *Version { return newSpilled(key, nil, 0) }

func keyBefore(a, b *Version) bool { return a.Key() < b.Key() }

func (v *Version) inline() bool { return v.keyLen != spilledLen }

func (v *Version) spilled() *spilled { return (*spilled)(unsafe.Pointer(v)) }

func (v *Version) body() []byte {
	return unsafe.Slice((*byte)(unsafe.Add(unsafe.Pointer(v), headBytes)), int(v.keyLen)+int(v.valueLen))
}

func (v *Version) Key() string {
	if v.inline() {
		return unsafe.String((*byte)(unsafe.Add(unsafe.Pointer(v), headBytes)), v.keyLen)
	}
	return v.spilled().key
}

// Lease is zero if there is none.
func (v *Version) Lease() int64 {
	if v.inline() {
		return 0
	}
	return v.spilled().lease
}

// Value must not be modified.
func (v *Version) Value() []byte { return slices.Clip(v.growable()) }

// growable is the value with whatever capacity appends have left spare.
func (v *Version) growable() []byte {
	if v.inline() {
		return v.body()[v.keyLen:]
	}
	return v.spilled().value
}

func (v *Version) bytes() int64 { return int64(len(v.Key()) + len(v.growable())) }

// KeyValue is v as a caller with the given scope sees it.
func (v *Version) KeyValue(scope keyrange.Scope) *pb.KeyValue {
	return &pb.KeyValue{
		Key: scope.Relative(v.Key()), Value: v.Value(), Lease: v.Lease(),
		CreateRevision: v.CreateRevision, ModRevision: v.ModRevision, Version: v.Number,
	}
}
