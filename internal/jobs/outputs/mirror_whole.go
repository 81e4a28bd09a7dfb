package outputs

import (
	"archive/zip"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/muster/muster/internal/jobs/workspace"
)

// This file decides whether a file is whole, and so may replace its stored version.

const (
	// CutOffSuffix ends the key of a file that may have been cut off. Its last whole version keeps the plain key.
	CutOffSuffix = ".cut-off"
	// patientPasses is how many passes a file may wait before that is worth saying.
	patientPasses = 3
	// summedBytes at each end of a file are hashed, to learn later that it has only been appended to.
	summedBytes = 32 << 20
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
	case m.Ending != nil && m.Ending() && !same:
		return notYet
	}
	file, _, err := openRegular(root, name)
	if err != nil {
		return whole // sending it reports the error
	}
	defer file.Close()
	writing, _ := beingWritten(file)
	settled := time.Since(time.Unix(0, now.ModifiedNs)).Abs() >= settle
	protected := known && !stored.Unfinished
	switch _, broken := inspectZip(file, now.Size); {
	case same:
		if settled && !writing && !broken {
			stored.Unfinished = false
			m.note(name, stored)
		}
		return upToDate
	case protected && stored.version == now:
		return whole
	case protected && stored.isPrefixOf(file, now.Size):
		return appended
	case broken && (protected || writing), protected && now.Size == 0 && stored.Size > 0:
		return notYet
	case settled && !writing:
		return whole
	case !protected && settled, (!protected || stored.Inherited) && m.waits[name] >= patientPasses:
		return unfinished
	}
	return notYet
}

// describe returns the entry of a file that has, or a moment ago had, the given version. A sum of zero is worked out.
func describe(root *os.Root, name string, v version, sum uint64) entry {
	e := entry{version: v, Sum: sum}
	file, info, err := openRegular(root, name)
	if err != nil {
		return e
	}
	defer file.Close()
	e.Mode = info.Mode().Perm()
	e.Identity, _ = history(file)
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

// summer works out what sumOf would, from all the bytes of a file as they pass.
type summer struct {
	digest       *xxhash.Digest
	size, offset int64
}

func (s *summer) Write(data []byte) (int, error) {
	head, tail := ends(s.size)
	index := func(offset int64) int64 { return min(max(offset-s.offset, 0), int64(len(data))) }
	_, _ = s.digest.Write(data[:index(head)])
	_, _ = s.digest.Write(data[index(tail):])
	s.offset += int64(len(data))
	return len(data), nil
}

// isPrefixOf reports whether a file begins with the stored version, so that replacing that loses nothing.
func (e entry) isPrefixOf(file *os.File, size int64) bool {
	// A large file that has changed and has not grown may have been overwritten between the hashed ends.
	head, tail := ends(e.Size)
	longEnough := size > e.Size || size == e.Size && head == tail
	return e.Sum != 0 && e.Size > 0 && longEnough && sumOf(file, e.Size) == e.Sum
}

// inspectZip knows the format of torch.save, NumPy's savez and Keras, whose directory is written last.
func inspectZip(file *os.File, size int64) (isZip, broken bool) {
	var magic [4]byte
	if _, err := file.ReadAt(magic[:], 0); err != nil || string(magic[:]) != "PK\x03\x04" {
		return false, false
	}
	_, err := zip.NewReader(file, size)
	return true, err != nil && !errors.Is(err, zip.ErrInsecurePath)
}

// Change is a file that differs from its whole stored version.
type Change struct {
	Name     string
	Modified time.Time
	// Writing says that a process has it open for writing, and Closed that none has. Some systems tell neither.
	Writing, Closed bool
}

// eachChange visits the files whose next copy would replace a whole version.
func (m *Mirror) eachChange(visit func(c Change, file *os.File, size int64, stored entry)) {
	root, err := os.OpenRoot(m.Dir)
	if err != nil {
		return
	}
	defer root.Close()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.load()
	for name, stored := range m.sent {
		if stored.Unfinished || m.Grows(name) {
			continue
		}
		file, info, err := openRegular(root, name)
		if err != nil {
			continue
		}
		if versionOf(info) != stored.version {
			writing, known := beingWritten(file)
			visit(Change{name, info.ModTime(), writing, known && !writing}, file, info.Size(), stored)
		}
		_ = file.Close()
	}
}

// eachBrokenNew visits the zip archives that have no directory, and no whole version in storage.
func (m *Mirror) eachBrokenNew(visit func(Change)) {
	root, err := os.OpenRoot(m.Dir)
	if err != nil {
		return
	}
	defer root.Close()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.load()
	for _, folder := range m.Folders {
		for _, found := range workspace.Walk(root, folder, MaxFiles) {
			name := string(found.GetPath())
			if found.GetProblem() != "" || !fs.ValidPath(name) || m.Grows(name) || !m.lacksWhole(name) {
				continue
			}
			file, info, err := openRegular(root, name)
			if err != nil {
				continue
			}
			if _, broken := inspectZip(file, info.Size()); broken {
				visit(Change{Name: name, Modified: info.ModTime()})
			}
			_ = file.Close()
		}
	}
}

// Changes returns, by name, the files whose next copy would replace a whole version.
func (m *Mirror) Changes() map[string]Change {
	changes := map[string]Change{}
	m.eachChange(func(c Change, _ *os.File, _ int64, _ entry) { changes[c.Name] = c })
	return changes
}

// Doubt is how far the way that its writer ended speaks against a file.
type Doubt int

// The degrees of doubt, and the files that each takes to be cut off.
const (
	// NoDoubt takes only a zip archive that has no directory.
	NoDoubt Doubt = iota
	// SomeDoubt also takes a file that is shorter than its stored version.
	SomeDoubt
	// StrongDoubt also takes one that is longer.
	StrongDoubt
	// Interrupted takes any: the writer had it open, and did not finish.
	Interrupted
)

// FindCutOff is for when the writers are gone. It returns, in order, the files that they may not have finished,
// and the others that have changed in the same folders, which may be parts of one checkpoint. A file that was only
// appended to is never among them.
func (m *Mirror) FindCutOff(doubtOf func(Change) Doubt) (names []string) {
	var others []string
	torn := map[string]bool{}
	m.eachChange(func(c Change, file *os.File, size int64, stored entry) {
		if stored.isPrefixOf(file, size) {
			return
		}
		doubt := doubtOf(c)
		finished := doubt == NoDoubt
		isZip, broken := inspectZip(file, size)
		identity, renamed := history(file)
		replaced := identity != 0 && stored.Identity != 0 && identity != stored.Identity
		// PyTorch writes the directory even when an exception ends the save, so the length still counts.
		if isZip || replaced && doubt != Interrupted {
			doubt = min(doubt, SomeDoubt)
		}
		if replaced && renamed {
			doubt = NoDoubt
		}
		suspect := doubt >= SomeDoubt && size < stored.Size || doubt >= StrongDoubt && size > stored.Size
		if !broken && !suspect && doubt != Interrupted {
			others = append(others, c.Name)
			return
		}
		names = append(names, c.Name)
		if !finished { // one bad archive must not hold back the results of a job that ended well
			torn[path.Dir(c.Name)] = true
		}
	})
	m.eachBrokenNew(func(c Change) {
		if doubtOf(c) != NoDoubt {
			names, torn[path.Dir(c.Name)] = append(names, c.Name), true
		}
	})
	for _, name := range others {
		if torn[path.Dir(name)] {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names) // one of Folders may be within another
}

// SetCutOff has the named files stored beside their whole versions, with CutOffSuffix.
func (m *Mirror) SetCutOff(names []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.cut = map[string]bool{}
	for _, name := range names {
		m.cut[name] = true
	}
}

// lacksWhole reports whether a file has no whole version to go back to. The caller holds mu.
func (m *Mirror) lacksWhole(name string) bool {
	stored, known := m.sent[name]
	return !known || stored.Unfinished
}

// Gaps returns, in order, the files set as cut off that have no whole version. If there are any, it also returns the
// stored files that Dir has lost, since one of those may be the checkpoint that they were to replace.
func (m *Mirror) Gaps() (neverWhole, deleted []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.load()
	for name := range m.cut {
		if m.lacksWhole(name) {
			neverWhole = append(neverWhole, name)
		}
	}
	if len(neverWhole) == 0 {
		return nil, nil
	}
	for name, stored := range m.sent {
		if _, err := os.Lstat(filepath.Join(m.Dir, name)); errors.Is(err, fs.ErrNotExist) && !stored.Unfinished && m.lists(name) {
			deleted = append(deleted, name)
		}
	}
	slices.Sort(neverWhole)
	slices.Sort(deleted)
	return neverWhole, deleted
}
