package disk

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// checkBolt verifies the structure of a Bolt file without writing to it.
//
// Bolt cannot be trusted to detect damage itself. It turns a missing or empty file into a new database. One flipped bit
// in a page header sends its cursors into a loop that allocates without limit, and its own checker runs on a goroutine
// where a panic cannot be recovered.
func checkBolt(path string) error {
	file, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		return errors.New("the file is missing")
	} else if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if info.Size() == 0 {
		return errors.New("the file is empty")
	}
	// This reads only the two meta pages, which have checksums.
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{ReadOnly: true, Timeout: boltLockWait})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return ErrInUse
	} else if err != nil {
		return err
	}
	defer func() { _ = db.Close() }()
	return db.View(func(tx *bbolt.Tx) error {
		if tx.Size() > info.Size() {
			return fmt.Errorf("the file is cut short: it has %d of %d bytes", info.Size(), tx.Size())
		}
		pageSize := uint64(db.Info().PageSize)
		tree := boltTree{file: file, pageSize: pageSize, visited: make([]bool, uint64(tx.Size())/pageSize)}
		if err := tree.checkPage(uint64(tx.Cursor().Bucket().Root()), nil, nil); err != nil {
			return err
		}
		return tree.checkFreeList(uint64(tx.ID() % 2))
	})
}

// Bolt's file format, version 2, in the machine's byte order:
//
//	page header:     id u64, kind u16, elements u16, further pages u32
//	branch element:  key offset u32, key length u32, child page u64
//	leaf element:    is a bucket u32, key offset u32, key length u32, value length u32
//	bucket value:    root page u64, sequence u64, and a leaf page if the root is 0
//	free list:       a page header, then page ids u64
const (
	boltHeaderLen  = 16
	boltElementLen = 16
	boltBucketLen  = 16
	boltBranch     = 1
	boltLeaf       = 2
	boltFreeList   = 16
	boltFreeListAt = 48 // where a meta page names the free list's page
)

type boltTree struct {
	file     *os.File
	pageSize uint64
	visited  []bool // by page
}

// claim marks a page as used, and fails if it already was.
func (t *boltTree) claim(id uint64) error {
	if id < 2 || id >= uint64(len(t.visited)) {
		return fmt.Errorf("it refers to page %d of %d", id, len(t.visited))
	}
	if t.visited[id] {
		return fmt.Errorf("page %d is used twice", id)
	}
	t.visited[id] = true
	return nil
}

// readPage claims and returns a page, with its overflow pages.
func (t *boltTree) readPage(id uint64) ([]byte, error) {
	if err := t.claim(id); err != nil {
		return nil, err
	}
	var header [boltHeaderLen]byte
	if _, err := t.file.ReadAt(header[:], int64(id*t.pageSize)); err != nil {
		return nil, err
	}
	if binary.NativeEndian.Uint64(header[:]) != id {
		return nil, errBoltPage
	}
	further := uint64(binary.NativeEndian.Uint32(header[12:]))
	for i := range further {
		if err := t.claim(id + 1 + i); err != nil {
			return nil, err
		}
	}
	page := make([]byte, (1+further)*t.pageSize)
	_, err := t.file.ReadAt(page, int64(id*t.pageSize))
	return page, err
}

// checkFreeList verifies that no page in use is also on the free list. Only raft-wal's file stores that list.
func (t *boltTree) checkFreeList(metaPage uint64) error {
	order := binary.NativeEndian
	var field [8]byte
	if _, err := t.file.ReadAt(field[:], int64(metaPage*t.pageSize+boltFreeListAt)); err != nil {
		return err
	}
	id := order.Uint64(field[:])
	if id == math.MaxUint64 {
		return nil
	}
	page, err := t.readPage(id)
	if err != nil {
		return err
	}
	count, free := uint64(order.Uint16(page[10:])), page[boltHeaderLen:]
	if count == math.MaxUint16 { // too many for the header
		count, free = order.Uint64(free), free[8:]
	}
	if order.Uint16(page[8:]) != boltFreeList || count > uint64(len(free)/8) {
		return errBoltPage
	}
	for i := range count {
		if err := t.claim(order.Uint64(free[8*i:])); err != nil {
			return err
		}
	}
	return nil
}

// checkPage checks a subtree whose keys must lie in [low, high); nil is no bound.
func (t *boltTree) checkPage(id uint64, low, high []byte) error {
	page, err := t.readPage(id)
	if err != nil {
		return err
	}
	return t.checkNode(page, low, high)
}

func (t *boltTree) checkNode(page, low, high []byte) error {
	elements, err := parseBoltPage(page)
	if err != nil {
		return err
	}
	for i, element := range elements {
		next := high
		if i+1 < len(elements) {
			next = elements[i+1].key
		}
		switch {
		case bytes.Compare(element.key, low) < 0, next != nil && bytes.Compare(element.key, next) >= 0:
			err = errors.New("its keys are out of order")
		case element.isBranch:
			err = t.checkPage(element.child, element.key, next)
		case element.isBucket:
			err = t.checkBucket(element.value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (t *boltTree) checkBucket(value []byte) error {
	if len(value) < boltBucketLen {
		return errBoltPage
	}
	if root := binary.NativeEndian.Uint64(value); root != 0 {
		return t.checkPage(root, nil, nil)
	}
	return t.checkNode(value[boltBucketLen:], nil, nil)
}

type boltElement struct {
	key, value         []byte
	child              uint64
	isBranch, isBucket bool
}

var errBoltPage = errors.New("a page is malformed")

func parseBoltPage(page []byte) ([]boltElement, error) {
	if len(page) < boltHeaderLen {
		return nil, errBoltPage
	}
	order := binary.NativeEndian
	kind, count := order.Uint16(page[8:]), int(order.Uint16(page[10:]))
	if kind != boltLeaf && (kind != boltBranch || count == 0) || boltHeaderLen+count*boltElementLen > len(page) {
		return nil, errBoltPage
	}
	elements := make([]boltElement, count)
	for i := range elements {
		rest := page[boltHeaderLen+i*boltElementLen:]
		field := func(n int) uint64 { return uint64(order.Uint32(rest[4*n:])) }
		element := &elements[i]
		var offset, keyLen, valueLen uint64
		if kind == boltBranch {
			element.isBranch, element.child = true, order.Uint64(rest[8:])
			offset, keyLen = field(0), field(1)
		} else {
			element.isBucket = field(0)&1 != 0
			offset, keyLen, valueLen = field(1), field(2), field(3)
		}
		if keyLen == 0 || offset < boltElementLen || offset+keyLen+valueLen > uint64(len(rest)) {
			return nil, errBoltPage
		}
		element.key, element.value = rest[offset:][:keyLen], rest[offset+keyLen:][:valueLen]
	}
	return elements, nil
}
