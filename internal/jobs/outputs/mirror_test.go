package outputs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/storage"
	pb "github.com/muster/muster/proto/muster/v1"
)

// lab mirrors one folder to another, through a hook.
type lab struct {
	t          *testing.T
	from, host string
	ledger     string
	// onPut may replace what is read, or fail.
	onPut func(key string, from io.Reader) (io.Reader, error)
}

func newLab(t *testing.T) *lab {
	return &lab{t: t, from: t.TempDir(), host: t.TempDir(), ledger: filepath.Join(t.TempDir(), "ledger")}
}

type hooked struct {
	storage.Store
	lab *lab
}

func (h hooked) Put(ctx context.Context, key string, size int64, from io.Reader) (err error) {
	if h.lab.onPut != nil {
		if from, err = h.lab.onPut(key, from); err != nil {
			return err
		}
	}
	return h.Store.Put(ctx, key, size, from)
}

func (l *lab) mirror() *Mirror {
	return &Mirror{
		Dir: l.from, Folders: []string{"."}, To: "to", Ledger: l.ledger, Grows: func(name string) bool {
			return filepath.Ext(name) == ".log"
		},
		Open: func(ctx context.Context) (storage.Store, error) {
			store, err := storage.Open(ctx, storage.Config{Block: &pb.CheckpointStorage{Type: "shared_fs",
				HostPath: l.host}})
			return hooked{store, l}, err
		},
	}
}

func (l *lab) write(name, content string) {
	assert.NoError(l.t, os.WriteFile(filepath.Join(l.from, name), []byte(content), 0o600))
}

func (l *lab) copy(m *Mirror, settle time.Duration) Tally {
	l.t.Helper()
	tally, err := m.Copy(l.t.Context(), settle)
	require.NoError(l.t, err)
	return tally
}

// stored includes any drafts.
func (l *lab) stored() map[string]string {
	files := map[string]string{}
	entries, _ := os.ReadDir(filepath.Join(l.host, "to"))
	for _, entry := range entries {
		content, err := os.ReadFile(filepath.Join(l.host, "to", entry.Name()))
		require.NoError(l.t, err)
		files[entry.Name()] = string(content)
	}
	return files
}

func TestOnlyWhatIsNewOrChangedIsSent(t *testing.T) {
	l := newLab(t)
	m := l.mirror()
	l.write("a.pt", "a")
	l.write("b.log", "b")
	assert.Equal(t, 1, l.copy(m, time.Hour).Files, "the checkpoint may be half written")
	assert.Equal(t, map[string]string{"b.log": "b"}, l.stored())
	assert.Equal(t, 1, l.copy(m, 0).Files)
	assert.Zero(t, l.copy(m, 0).Files)
	assert.Zero(t, l.copy(l.mirror(), 0).Files, "the ledger is read")

	l.write("b.log", "bb")
	require.NoError(t, os.Remove(filepath.Join(l.from, "a.pt")))
	assert.Equal(t, Tally{Files: 1, Bytes: 2}, l.copy(m, 0))
	assert.Equal(t, map[string]string{"a.pt": "a", "b.log": "bb"}, l.stored())

	require.NoError(t, os.Remove(filepath.Join(l.host, "to", "b.log")))
	assert.Equal(t, 1, l.copy(l.mirror(), 0).Files, "the ledger is checked")
}

func TestAFileThatChangesAsItIsReadKeepsItsEarlierCopy(t *testing.T) {
	for _, test := range []struct{ name, becomes, want string }{
		{"a.pt", "new text, and more", "old"},
		{"a.pt", "n", "old"},
		{"a.log", "NEW TEXT, AND MORE", "old"},
		{"a.log", "n", "old"},
		{"a.log", "new text, and more", "new text"},
	} {
		l := newLab(t)
		m := l.mirror()
		l.write(test.name, "old")
		l.copy(m, 0)
		l.write(test.name, "new text")
		l.onPut = func(_ string, from io.Reader) (io.Reader, error) {
			start, err := io.ReadAll(io.LimitReader(from, 3))
			l.write(test.name, test.becomes)
			return io.MultiReader(strings.NewReader(string(start)), from), err
		}
		_, err := m.Copy(t.Context(), 0)
		assert.Equal(t, test.want == "old", errors.Is(err, errChanged), "%v: %v", test, err)
		assert.Equal(t, map[string]string{test.name: test.want}, l.stored())
		l.onPut = nil
		l.copy(m, 0)
		assert.Equal(t, map[string]string{test.name: test.becomes}, l.stored())
	}
}

func TestFilesThatAlwaysFailBlockNoOthers(t *testing.T) {
	l := newLab(t)
	m := l.mirror()
	for i := range 3 * maxFailures {
		l.write(fmt.Sprint("bad", i), "")
	}
	l.write("good", "large, and so last")
	var tried atomic.Int32
	l.onPut = func(key string, from io.Reader) (io.Reader, error) {
		if tried.Add(1); key != "to/good" {
			return nil, errors.New("refused")
		}
		return from, nil
	}
	for range 4 {
		_, err := m.Copy(t.Context(), 0)
		assert.ErrorContains(t, err, "refused")
		assert.LessOrEqual(t, int(tried.Swap(0)), maxFailures+FilesAtOnce)
	}
	assert.Contains(t, l.stored(), "good")
}

// Which copy runs first is up to the scheduler, hence the many passes.
func TestAPassThatGivesUpSkipsOnlyItsLastFiles(t *testing.T) {
	l := newLab(t)
	var keys []string
	for i := range 3 * maxFailures {
		name := fmt.Sprintf("%02d", i)
		l.write(name, "")
		keys = append(keys, "to/"+name)
	}
	for range 200 {
		var tried []string
		var mu sync.Mutex
		l.onPut = func(key string, _ io.Reader) (io.Reader, error) {
			mu.Lock()
			defer mu.Unlock()
			tried = append(tried, key)
			return nil, errors.New("refused")
		}
		_, err := l.mirror().Copy(t.Context(), 0)
		require.ErrorContains(t, err, "refused")
		require.GreaterOrEqual(t, len(tried), maxFailures)
		require.ElementsMatch(t, keys[:len(tried)], tried)
	}
}

func TestNoLinkLeadsOut(t *testing.T) {
	l, outside := newLab(t), t.TempDir()
	l.write("a", "a")
	require.NoError(t, errors.Join(
		os.WriteFile(filepath.Join(outside, "private"), nil, 0o600),
		os.Symlink(filepath.Join(outside, "private"), filepath.Join(l.from, "out")),
		os.Symlink("a", filepath.Join(l.from, "latest")),
		syscall.Mkfifo(filepath.Join(l.from, "pipe"), 0o600),
	))
	assert.Len(t, l.copy(l.mirror(), 0).LeftOut, 2)
	assert.Equal(t, map[string]string{"a": "a", "latest": "a"}, l.stored())

	require.NoError(t, errors.Join(os.RemoveAll(filepath.Join(l.host, "to")),
		os.Symlink(outside, filepath.Join(l.host, "to"))))
	_, err := l.mirror().Copy(t.Context(), 0)
	assert.Error(t, err)
	assert.NoFileExists(t, filepath.Join(outside, "a"))
}

func TestADeadMountIsReportedWhileThePassHangs(t *testing.T) {
	defer func(was time.Duration) { hangLimit = was }(hangLimit)
	hangLimit = time.Millisecond
	l := newLab(t)
	l.write("a", "a")
	m := l.mirror()
	mount, revive := context.WithCancelCause(t.Context())
	defer time.AfterFunc(time.Minute, func() { revive(errors.New("nothing was reported")) }).Stop()
	m.Hung = revive
	l.onPut = func(_ string, from io.Reader) (io.Reader, error) {
		<-mount.Done()
		return from, nil
	}
	assert.Equal(t, 1, l.copy(m, 0).Files)
	assert.EqualError(t, context.Cause(mount), "the storage has not answered for 1ms")
}
