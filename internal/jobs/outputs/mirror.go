// Package outputs keeps a copy of a folder in storage while a job writes to it. It decides which files are whole, and
// keeps the manifest from which a restart restores them.
package outputs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/jobs/workspace"
)

const (
	// FilesAtOnce are copied at the same time.
	FilesAtOnce = 4
	// maxFailures ends a pass, which in an outage would otherwise try every file.
	maxFailures = 8
	// maxSettle is the longest that a file must stay unchanged before it counts as written.
	maxSettle = 5 * time.Second
)

// hangLimit is longer than the store's own limit, so only a call that could not be cancelled reaches it.
var hangLimit = storage.StallLimit + 10*time.Second

// Settle is the argument of Mirror.Copy for passes that are period apart.
func Settle(period time.Duration) time.Duration { return min(period, maxSettle) }

// Mirror copies new and changed files to storage. It deletes nothing.
type Mirror struct {
	Open func(context.Context) (storage.Store, error)
	// Folders are paths below Dir, which need not exist. No link leads out of Dir.
	Dir     string
	Folders []string
	// A file's key is To and then its path without Strip.
	To, Strip string
	// Grows reports whether any prefix of a file is useful, as that of a log is.
	Grows func(name string) bool
	// Ledger is a file that tells the next Mirror what this one has sent.
	Ledger string
	// Hung, if set, is called during Copy if the pass is stuck and cannot be cancelled, as on a dead mount.
	Hung func(error)

	// Manifest has the mirror keep a list in storage of the files that Dir still has, for Contents.
	Manifest bool
	// Ending, if set, reports that the writers are being stopped. Until the last pass only growing files are then sent.
	Ending func() bool
	// KeepDeleted leaves the files that Dir has lost in the manifest, since their writer may not be who deleted them.
	KeepDeleted bool

	mu sync.Mutex
	// sent is the ledger, and verified says that it has been checked against the storage.
	sent     map[string]entry
	verified bool
	// unsaved and unpublished say that the ledger's file and the manifest are out of date.
	unsaved, unpublished bool
	// present has the files that the latest pass saw, and waits counts the passes that each has been waiting for.
	present map[string]bool
	waits   map[string]int
	// links has the targets of the links that the latest pass saw, and open the files that it found open for writing.
	links map[string]string
	open  map[string]openFile
	// passes counts the passes that have begun.
	passes int
	// cut has the files that must not replace their stored versions, and sentAside those stored beside them.
	cut       map[string]bool
	sentAside map[string]version
	// failures counts each file's failed uploads. Files that keep failing are sent last, so that they block no others.
	failures map[string]int
}

type version struct {
	Size       int64 `json:"size"`
	ModifiedNs int64 `json:"modified_ns"`
}

// Tally is what one pass did.
type Tally struct {
	Files int
	Bytes int64
	// LeftOut has a sentence for each file that cannot be copied at all.
	LeftOut []string
	// Behind names, in order, the files that several passes in a row found changing or open, and could not send.
	Behind []string
	// Published says that the manifest is up to date, and that all of its files are in this folder.
	Published bool
}

// Copy makes one pass. A file waits for a later pass if it has changed within settle, is open for writing, or changes
// while it is read. A settle of zero means that this is the last pass: no file waits, and one that changes while it is
// read is an error.
func (m *Mirror) Copy(ctx context.Context, settle time.Duration) (tally Tally, _ error) {
	root, err := os.OpenRoot(m.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return tally, nil
	} else if err != nil {
		return tally, err
	}
	defer root.Close()
	moved, stop := storage.Watchdog(hangLimit, func(err error) {
		if m.Hung != nil {
			m.Hung(err)
		}
	})
	defer stop()
	if err := m.verifyLedger(ctx); err != nil {
		return tally, err
	}
	due, err := m.look(root, settle, &tally)
	if err != nil {
		return tally, err
	}
	moved()
	if len(due) > 0 {
		err = m.sendAll(ctx, root, due, settle, &tally, moved)
	}
	m.finish(&tally)
	// Publish even after a failure, so that one bad file does not hide the good ones.
	return tally, cmp.Or(err, m.publish(ctx, &tally))
}

func (m *Mirror) sendAll(
	ctx context.Context, root *os.Root, due []string, settle time.Duration, tally *Tally, moved func(),
) error {
	store, err := m.Open(ctx)
	if err != nil {
		return err
	}
	defer store.Close()

	var failures []error
	var copies sync.WaitGroup
	turns := semaphore.NewWeighted(FilesAtOnce)
	pass, enough := context.WithCancel(ctx)
	defer enough()
	for _, name := range due {
		// A file that has got a slot is tried, even if later files fail first and end the pass.
		if turns.Acquire(pass, 1) != nil {
			break
		}
		copies.Go(func() {
			defer turns.Release(1)
			size, err := m.store(ctx, store, root, name, settle, moved)
			moved()
			m.mu.Lock()
			defer m.mu.Unlock()
			switch {
			case err == nil:
				tally.Files++
				tally.Bytes += size
			case errors.Is(err, fs.ErrNotExist), errors.Is(err, errChanged) && settle > 0:
			default:
				m.failures[name]++
				failures = append(failures, fmt.Errorf("cannot copy %q: %w", name, err))
				if len(failures) == maxFailures {
					enough()
				}
			}
		})
	}
	copies.Wait()
	// Sort, so that one outage keeps giving the same error.
	slices.SortFunc(failures, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
	return cmp.Or(append(failures, context.Cause(ctx))...)
}

func (m *Mirror) key(name string) string { return path.Join(m.To, strings.TrimPrefix(name, m.Strip)) }

// look is the start of a pass. It returns the files to send, small ones first.
func (m *Mirror) look(root *os.Root, settle time.Duration, tally *Tally) ([]string, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	sizes, seen := map[string]int64{}, map[string]bool{}
	m.links = map[string]string{}
	m.passes++
	files := workspace.Walk(root, storage.MaxFiles, m.Folders...)
	if len(files) > storage.MaxFiles {
		return nil, storage.ErrTooMany
	}
	for _, file := range files {
		name, now := string(file.GetPath()), version{file.GetSize(), file.GetModifiedUnixNs()}
		if seen[name] {
			continue
		}
		seen[name] = true
		switch {
		case m.Manifest && len(file.GetLink()) > 0 && utf8.ValidString(name) && utf8.Valid(file.GetLink()):
			m.links[name] = string(file.GetLink())
			delete(m.waits, name)
		case file.GetProblem() != "":
			delete(m.waits, name)
			tally.LeftOut = append(tally.LeftOut, fmt.Sprintf("%.200q: %s", name, file.GetProblem()))
		case !utf8.ValidString(name):
			tally.LeftOut = append(tally.LeftOut, fmt.Sprintf("%.200q: its name is not UTF-8", name))
		default:
			switch m.roleOf(root, name, now, settle) {
			case upToDate:
				delete(m.waits, name)
			case notYet:
				m.waits[name]++
			default:
				m.waits[name]++
				sizes[name] = now.Size
			}
		}
	}
	m.present = seen
	maps.DeleteFunc(m.waits, func(name string, _ int) bool { return !seen[name] })
	maps.DeleteFunc(m.open, func(_ string, f openFile) bool { return f.lastPass < m.passes })
	maps.DeleteFunc(m.failures, func(name string, _ int) bool { return !seen[name] })
	return slices.SortedFunc(maps.Keys(sizes), func(a, b string) int {
		return cmp.Or(m.failures[a]-m.failures[b], cmp.Compare(sizes[a], sizes[b]), strings.Compare(a, b))
	}), nil
}

// store sends one file, and notes it in the ledger.
func (m *Mirror) store(
	ctx context.Context, to storage.Store, root *os.Root, name string, settle time.Duration, moved func(),
) (int64, error) {
	file, info, err := workspace.OpenRegular(root, name)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	// The upload may start long after the pass began, so judge the file again.
	as, key, sent := whole, m.key(name), versionOf(info)
	if !m.Grows(name) {
		m.mu.Lock()
		as = m.roleOf(root, name, sent, settle)
		m.mu.Unlock()
	}
	switch as {
	case notYet, upToDate:
		return 0, errChanged
	case cutOff:
		key += CutOffSuffix
	}
	permissions, err := sourcePermissions(root, name, key, info.Mode())
	if err != nil {
		return 0, err
	}
	// What is sent is hashed, since the file may have changed again by the end of the upload.
	sum := xxhash.New()
	s := &snapshot{file: file, version: sent, grows: m.Grows(name) || as == appended, sum: xxhash.New(), moved: moved}
	err = to.Put(storage.WithPermissions(ctx, permissions), key, sent.Size, io.TeeReader(s, summer(sum, sent.Size)))
	if s.changed.Load() {
		return 0, errChanged
	} else if err != nil {
		return 0, err
	}
	stored := entry{version: sent}
	if !m.Grows(name) {
		stored = describe(root, name, sent, sum.Sum64())
		stored.Unfinished = as == unfinished
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.failures, name)
	delete(m.waits, name)
	if as == cutOff {
		m.sentAside[name] = sent
	} else {
		m.note(name, stored)
	}
	return sent.Size, nil
}
