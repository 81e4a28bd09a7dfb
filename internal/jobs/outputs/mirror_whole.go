package outputs

import (
	"archive/zip"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/iofunc"
)

// This file decides whether a file is whole, and so may replace its stored version.

const (
	// CutOffSuffix ends the key of a file that may have been cut off. Its last whole version keeps the plain key.
	CutOffSuffix = ".cut-off"
	// behindAfterPasses is how many passes a file may wait before it is reported as behind.
	behindAfterPasses = 3
	// summedBytes at each end of a file are hashed, to learn later that it has only been appended to.
	summedBytes = 32 << 20
	// tailBytes at the end of a file are hashed, to learn later whether an overwrite reached the end.
	tailBytes = 4096
	// shrinkBytes is the most that a whole archive is taken to shrink between saves, as pickled numbers change length.
	shrinkBytes = 64 << 10
)

// role is what a pass does with a file.
type role int

const (
	upToDate role = iota
	notYet
	whole
	// appended begins with its stored version, and may go on growing as it is sent.
	appended
	// unfinished is sent because any version is better than none.
	unfinished
	cutOff
)

// openFile is a file that each pass from firstPass to lastPass found open for writing.
type openFile struct {
	version
	firstPass, lastPass int
}

// roleOf is called with mu held.
func (m *Mirror) roleOf(root *os.Root, name string, now version, settle time.Duration) role {
	stored, known := m.sent[name]
	same := known && stored.version == now && !stored.Inherited
	switch {
	case same && !stored.Unfinished, m.cut[name] && m.sentAside[name] == now:
		return upToDate
	case m.cut[name]:
		return cutOff
	case m.Grows(name), settle == 0 && !same:
		return whole
	}
	file, _, err := workspace.OpenRegular(root, name)
	if err != nil {
		return whole // sending it reports the error
	}
	defer file.Close()
	writing, _ := beingWritten(file)
	if writing {
		m.open[name] = openFile{now, cmp.Or(m.open[name].firstPass, m.passes), m.passes}
	}
	settled := time.Since(time.Unix(0, now.ModifiedNs)).Abs() >= settle
	protected := known && !stored.Unfinished
	switch _, broken := inspectZip(file, now.Size); {
	case same:
		if settled && !writing && !broken {
			stored.Unfinished = false
			m.note(name, stored)
		}
		return upToDate
	case m.Ending != nil && m.Ending():
		return notYet
	case protected && stored.version == now:
		return whole
	case protected && stored.isPrefixOf(file, now.Size):
		return appended
	case broken && (protected || writing), protected && now.Size == 0 && stored.Size > 0:
		return notYet
	case settled && !writing:
		return whole
	case !protected && (settled || m.waits[name] >= behindAfterPasses):
		return unfinished
	}
	return notYet
}

// describe returns the entry of a file that has, or just had, the given version. If sum is zero, it is computed.
func describe(root *os.Root, name string, v version, sum uint64) entry {
	e := entry{version: v, Sum: sum}
	file, info, err := workspace.OpenRegular(root, name)
	if err != nil {
		return e
	}
	defer file.Close()
	e.Mode = info.Mode().Perm()
	e.Identity, _ = history(file)
	e.Tail = tailOf(file, v.Size)
	e.Members, _ = inspectZip(file, v.Size)
	if sum == 0 {
		e.Sum = sumOf(file, v.Size)
	}
	return e
}

// ends returns where the hashed head of a file ends, and where its hashed tail begins.
func ends(size int64) (head, tail int64) {
	head = min(size, summedBytes)
	return head, max(head, size-summedBytes)
}

// sumOf hashes the head and the tail of a file's first size bytes.
func sumOf(file *os.File, size int64) uint64 {
	head, tail := ends(size)
	sum := xxhash.New()
	both := io.MultiReader(io.NewSectionReader(file, 0, head), io.NewSectionReader(file, tail, size-tail))
	if _, err := io.Copy(sum, both); err != nil {
		return 0
	}
	return sum.Sum64()
}

// tailOf hashes the last block of a file. It returns zero for a file so small that one write replaces all of it.
func tailOf(file *os.File, size int64) uint64 {
	var tail [tailBytes]byte
	if _, err := file.ReadAt(tail[:], size-tailBytes); err != nil || size == tailBytes {
		return 0
	}
	return xxhash.Sum64(tail[:])
}

// summer computes what sumOf would, from the bytes of a file as they are sent.
func summer(sum io.Writer, size int64) iofunc.Writer {
	head, tail := ends(size)
	var written int64
	return func(data []byte) (int, error) {
		index := func(offset int64) int64 { return min(max(offset-written, 0), int64(len(data))) }
		_, _ = sum.Write(data[:index(head)])
		_, _ = sum.Write(data[index(tail):])
		written += int64(len(data))
		return len(data), nil
	}
}

// isPrefixOf reports whether a file begins with the stored version, so that replacing that loses nothing.
func (e entry) isPrefixOf(file *os.File, size int64) bool {
	// A large file that has changed and has not grown may have been overwritten between the hashed ends.
	head, tail := ends(e.Size)
	longEnough := size > e.Size || size == e.Size && head == tail
	return e.Sum != 0 && e.Size > 0 && longEnough && sumOf(file, e.Size) == e.Sum
}

// inspectZip knows the format of torch.save, NumPy's savez and Keras, whose directory is written last.
func inspectZip(file *os.File, size int64) (members int, broken bool) {
	var magic [4]byte
	if _, err := file.ReadAt(magic[:], 0); err != nil || string(magic[:]) != "PK\x03\x04" {
		return 0, false
	}
	archive, err := zip.NewReader(file, size)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) {
		return 0, true
	}
	return len(archive.File), false
}

// isWholeJSON recognizes a JSON object or array, of which no beginning is valid.
func isWholeJSON(file *os.File, size int64) bool {
	if filepath.Ext(file.Name()) != ".json" || size > summedBytes {
		return false
	}
	text, err := io.ReadAll(io.NewSectionReader(file, 0, size))
	return err == nil && json.Valid(text) && (text[0] == '{' || text[0] == '[')
}
