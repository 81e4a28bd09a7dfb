package storage

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/internal/job/workspace"
)

const (
	// FilesAtOnce are copied at the same time.
	FilesAtOnce = 4
	// maxFailures ends a pass, which in an outage would otherwise try every file.
	maxFailures = 8
	// maxSettle is the longest that a file must lie still before it counts as written.
	maxSettle = 5 * time.Second
)

// Settle is the argument of Mirror.Copy for passes that are period apart.
func Settle(period time.Duration) time.Duration { return min(period, maxSettle) }

// Mirror copies new and changed files to storage. It deletes nothing.
type Mirror struct {
	Open func(context.Context) (Store, error)
	// Folders are paths below Dir, which need not exist. No link leads out of Dir.
	Dir     string
	Folders []string
	// A file's key is To and then its path without Strip.
	To, Strip string
	// Grows reports whether any beginning of a file is worth having, as a log's is.
	Grows func(name string) bool
	// Ledger is a file that tells the next Mirror what this one has sent.
	Ledger string
	// Hung, if set, is told during Copy that the pass is stuck where nothing can end it, as on a dead mount.
	Hung func(error)

	mu   sync.Mutex
	sent map[string]version
	// failures sends the files that keep failing to the back, where they block no others.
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
}

// Copy makes one pass. Files that have changed in the last settle, or change as
// they are read, wait for a later one. With a settle of zero there is to be no
// later pass, so those are an error.
func (m *Mirror) Copy(ctx context.Context, settle time.Duration) (tally Tally, _ error) {
	root, err := os.OpenRoot(m.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return tally, nil
	} else if err != nil {
		return tally, err
	}
	defer root.Close()
	moved, stop := m.watch()
	defer stop()
	if m.sent == nil {
		m.sent, m.failures = m.recall(ctx), map[string]int{}
	}
	due, err := m.due(root, settle, &tally)
	if err != nil || len(due) == 0 {
		return tally, err
	}
	moved()
	store, err := m.Open(ctx)
	if err != nil {
		return tally, err
	}
	defer store.Close()

	var failures []error
	var copies sync.WaitGroup
	turns := semaphore.NewWeighted(FilesAtOnce)
	pass, enough := context.WithCancel(ctx)
	defer enough()
	for _, name := range due {
		// A file that has its turn is tried, even if later ones fail first and end the pass.
		if turns.Acquire(pass, 1) != nil {
			break
		}
		copies.Go(func() {
			defer turns.Release(1)
			sent, err := send(ctx, store, root, name, m.key(name), m.Grows(name), moved)
			moved()
			m.mu.Lock()
			defer m.mu.Unlock()
			switch {
			case err == nil:
				m.sent[name], tally.Files, tally.Bytes = sent, tally.Files+1, tally.Bytes+sent.Size
				delete(m.failures, name)
			case errors.Is(err, fs.ErrNotExist), errors.Is(err, errChanged) && settle > 0:
			default:
				m.failures[name]++
				if failures = append(failures, fmt.Errorf("cannot copy %q: %w", name, err)); len(failures) == maxFailures {
					enough()
				}
			}
		})
	}
	copies.Wait()
	if ledger, err := json.Marshal(m.sent); err == nil && tally.Files > 0 {
		_ = os.WriteFile(m.Ledger, ledger, 0o600) // without it, files are only sent again
	}
	// In order, so that one outage keeps giving the same error.
	slices.SortFunc(failures, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
	return tally, cmp.Or(append(failures, context.Cause(ctx))...)
}

// watch calls Hung when moved has not been called for hangLimit, and never once stop has returned.
func (m *Mirror) watch() (moved, stop func()) {
	var mu sync.Mutex
	limit, report := hangLimit, m.Hung
	timer := time.AfterFunc(limit, func() {
		mu.Lock()
		defer mu.Unlock()
		if report != nil {
			report(silentFor(limit))
		}
	})
	return func() { timer.Reset(limit) }, func() {
		mu.Lock()
		defer mu.Unlock()
		timer.Stop()
		report = nil
	}
}

func (m *Mirror) key(name string) string { return path.Join(m.To, strings.TrimPrefix(name, m.Strip)) }

// recall reads the ledger, and believes it about the files that the storage still has.
func (m *Mirror) recall(ctx context.Context) map[string]version {
	var sent map[string]version
	if ledger, err := os.ReadFile(m.Ledger); err != nil || json.Unmarshal(ledger, &sent) != nil || len(sent) == 0 {
		return map[string]version{}
	}
	sizes := map[string]int64{}
	if store, err := m.Open(ctx); err == nil {
		defer store.Close()
		stored, _ := store.List(ctx, m.To) // if it cannot say, all is sent again
		for _, object := range stored {
			sizes[path.Join(m.To, object.Name)] = object.Size
		}
	}
	maps.DeleteFunc(sent, func(name string, v version) bool {
		size, has := sizes[m.key(name)]
		return !has || size != v.Size
	})
	return sent
}

// due returns the files to send, small ones first.
func (m *Mirror) due(root *os.Root, settle time.Duration, tally *Tally) ([]string, error) {
	sizes, seen := map[string]int64{}, map[string]bool{}
	for _, folder := range m.Folders {
		for _, file := range workspace.Walk(root, folder, MaxFiles) {
			name, now := string(file.GetPath()), version{file.GetSize(), file.GetModifiedUnixNs()}
			seen[name] = true
			switch sent, known := m.sent[name]; {
			case file.GetProblem() != "":
				tally.LeftOut = append(tally.LeftOut, fmt.Sprintf("%.200q: %s", name, file.GetProblem()))
			case !utf8.ValidString(name):
				tally.LeftOut = append(tally.LeftOut, fmt.Sprintf("%.200q: its name is not UTF-8", name))
			case known && sent == now:
			case m.Grows(name) || time.Since(time.Unix(0, now.ModifiedNs)).Abs() >= settle:
				sizes[name] = now.Size
			}
		}
		if len(seen) > MaxFiles {
			return nil, ErrTooMany
		}
	}
	maps.DeleteFunc(m.sent, func(name string, _ version) bool { return !seen[name] })
	maps.DeleteFunc(m.failures, func(name string, _ int) bool { return !seen[name] })
	return slices.SortedFunc(maps.Keys(sizes), func(a, b string) int {
		return cmp.Or(m.failures[a]-m.failures[b], cmp.Compare(sizes[a], sizes[b]), strings.Compare(a, b))
	}), nil
}
