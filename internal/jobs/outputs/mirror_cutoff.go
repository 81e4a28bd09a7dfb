package outputs

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/jobs/workspace"
)

// This file decides, once the writers are gone, which files they may have left unfinished.

// Change is a file that differs from its whole stored version, or has none.
type Change struct {
	Name     string
	Modified time.Time
	// Writing says that a process has it open for writing, and Closed that none has. Some systems tell neither.
	Writing, Closed bool
}

// Doubt says how likely it is, from the way that its writer ended, that a file is unfinished.
type Doubt int

// The degrees of doubt, and the files that each one treats as cut off.
const (
	// NoDoubt takes only a zip archive that has no directory.
	NoDoubt Doubt = iota
	// SomeDoubt also takes a file that is shorter than its stored version.
	SomeDoubt
	// StrongDoubt also takes one that is longer or partly overwritten, and a new one that is shorter than the others of
	// its series.
	StrongDoubt
	// Interrupted takes any file: the writer had it open, and did not finish.
	Interrupted
)

var (
	// recordStream matches the files that are written record by record, so that any beginning is usable.
	recordStream = regexp.MustCompile(`tfevents|\.(log|out|err|txt|csv|tsv|jsonl|ndjson|wandb)$`)
	// sqliteJournal matches the files that belong to an SQLite database.
	sqliteJournal = regexp.MustCompile(`-(wal|shm|journal)$`)
	numbers       = regexp.MustCompile(`[0-9]+`)
)

// seriesOf returns the same name for step-100.bin and step-200.bin.
func seriesOf(name string) string { return numbers.ReplaceAllString(name, "0") }

// eachChange visits every Change. The caller holds mu.
func (m *Mirror) eachChange(visit func(c Change, file *os.File, now version)) {
	m.load()
	root, err := os.OpenRoot(m.Dir)
	if err != nil {
		return
	}
	defer root.Close()
	for _, found := range workspace.Walk(root, storage.MaxFiles, m.Folders...) {
		name := string(found.GetPath())
		now := version{found.GetSize(), found.GetModifiedUnixNs()}
		unchanged := !m.lacksWhole(name) && m.sent[name].version == now
		if unchanged || found.GetProblem() != "" || !fs.ValidPath(name) || m.Grows(name) {
			continue
		}
		if file, info, err := workspace.OpenRegular(root, name); err == nil {
			writing, known := beingWritten(file)
			visit(Change{name, info.ModTime(), writing, known && !writing}, file, versionOf(info))
			_ = file.Close()
		}
	}
}

// Changes returns the changed files by name.
func (m *Mirror) Changes() map[string]Change {
	m.mu.Lock()
	defer m.mu.Unlock()
	changes := map[string]Change{}
	m.eachChange(func(c Change, _ *os.File, _ version) { changes[c.Name] = c })
	return changes
}

// FindCutOff returns, in order, the files that their writers may not have finished, and the other rewritten files in
// the same folders, which may be parts of one checkpoint. A file that was only appended to is never among them.
func (m *Mirror) FindCutOff(doubtOf func(Change) Doubt) (names []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.load()
	smallest := map[string]int64{} // by series
	for name, stored := range m.sent {
		if series := seriesOf(name); !stored.Unfinished && stored.Size > 0 {
			smallest[series] = min(cmp.Or(smallest[series], stored.Size), stored.Size)
		}
	}
	var rewritten []string
	tornFolders := map[string]bool{}
	m.eachChange(func(c Change, file *os.File, now version) {
		stored, open, doubt := m.sent[c.Name], m.open[c.Name], doubtOf(c)
		if doubt != NoDoubt && open.version == now { // it has not been written to since a pass found it open
			doubt = Interrupted
		}
		switch {
		case m.isLiveDatabase(c.Name, file, now.Size):
			return
		case m.lacksWhole(c.Name):
			if !newFileIsCutOff(c.Name, file, now.Size, smallest[seriesOf(c.Name)], doubt) {
				return
			}
		case stored.isPrefixOf(file, now.Size):
			return
		case !stored.rewriteIsCutOff(file, now.Size, doubt):
			rewritten = append(rewritten, c.Name)
			return
		}
		names = append(names, c.Name)
		// A file that is kept open and updated in place, as a database is, is no part of a save. Nor does one broken
		// archive hold back the results of a job that ended well.
		keptOpen := open.lastPass-open.firstPass+1 >= behindAfterPasses && now.Size >= stored.Size
		if doubt != NoDoubt && !keptOpen {
			tornFolders[path.Dir(c.Name)] = true
		}
	})
	for _, name := range rewritten {
		if tornFolders[path.Dir(name)] {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names) // one of Folders may be within another
}

// isLiveDatabase recognizes an SQLite database and its journals, which together survive the death of their writer.
func (m *Mirror) isLiveDatabase(name string, file *os.File, size int64) bool {
	if sqliteJournal.MatchString(name) {
		return true
	}
	var magic [16]byte
	if _, err := file.ReadAt(magic[:], 0); err != nil || string(magic[:]) != "SQLite format 3\x00" {
		return false
	}
	// One that has shrunk and has no journal may be a copy that was interrupted.
	return size >= m.sent[name].Size || m.exists(name+"-wal") || m.exists(name+"-journal")
}

func (m *Mirror) exists(name string) bool {
	_, err := os.Lstat(filepath.Join(m.Dir, name))
	return !errors.Is(err, fs.ErrNotExist)
}

// newFileIsCutOff judges a file that has no whole version. usualSize is that of the smallest stored file of its series.
func newFileIsCutOff(name string, file *os.File, size, usualSize int64, doubt Doubt) bool {
	members, broken := inspectZip(file, size)
	switch _, renamed := history(file); {
	case doubt == NoDoubt, recordStream.MatchString(path.Base(name)), isWholeJSON(file, size):
		return false
	case broken, doubt == Interrupted && members == 0:
		return true
	default: // whole checkpoints of one series differ a little in size
		return doubt >= StrongDoubt && !renamed && size < usualSize-usualSize/100
	}
}

// rewriteIsCutOff judges a file whose whole stored version is e.
func (e entry) rewriteIsCutOff(file *os.File, size int64, doubt Doubt) bool {
	members, broken := inspectZip(file, size)
	identity, renamed := history(file)
	replaced := identity != 0 && e.Identity != 0 && identity != e.Identity
	switch {
	case broken:
		return true
	case doubt == NoDoubt, replaced && renamed, isWholeJSON(file, size):
		return false
	case size < e.Size && e.Members > 0 && members >= e.Members:
		return e.Size-size > min(e.Size/100, shrinkBytes)
	case size < e.Size: // PyTorch writes an archive's directory even when an exception ends the save
		return true
	case doubt == SomeDoubt, replaced && doubt != Interrupted:
		return false
	case size == e.Size && e.Tail != 0 && e.Tail == tailOf(file, size): // an overwrite in place stopped before the end
		return true
	default:
		return members == 0 && (doubt == Interrupted || size > e.Size)
	}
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
	return !known || stored.Unfinished || stored.Link != ""
}

// Gaps returns, in order, the files set as cut off that have no whole version. If there are any, or a save may have
// been about to begin, it also returns the stored files that Dir has lost, since one of those may be the checkpoint
// that the save was to replace.
func (m *Mirror) Gaps(betweenSaves bool) (neverWhole, deleted []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.load()
	for name := range m.cut {
		if m.lacksWhole(name) {
			neverWhole = append(neverWhole, name)
		}
	}
	if len(neverWhole) == 0 && !betweenSaves {
		return nil, nil
	}
	for name, stored := range m.sent {
		if !m.exists(name) && !stored.Unfinished && m.lists(name) {
			deleted = append(deleted, name)
		}
	}
	slices.Sort(neverWhole)
	slices.Sort(deleted)
	return neverWhole, deleted
}
