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
	Store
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
		Dir: l.from, Folders: []string{"."}, To: "to", Ledger: l.ledger, Grows: func(name string) bool { return filepath.Ext(name) == ".log" },
		Open: func(ctx context.Context) (Store, error) {
			store, err := Open(ctx, Config{Block: &pb.CheckpointStorage{Type: "shared_fs", HostPath: l.host}})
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

	require.NoError(t, errors.Join(os.RemoveAll(filepath.Join(l.host, "to")), os.Symlink(outside, filepath.Join(l.host, "to"))))
	_, err := l.mirror().Copy(t.Context(), 0)
	assert.Error(t, err)
	assert.NoFileExists(t, filepath.Join(outside, "a"))
}

// silent never answers.
type silent struct{ Store }

func (silent) Get(ctx context.Context, _ string, _ io.Writer) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestASilentStorageIsGivenUp(t *testing.T) {
	defer func(was time.Duration) { stallLimit = was }(stallLimit)
	stallLimit = time.Millisecond
	store, err := OpenWith(t.Context(), Config{}, func(context.Context, Config) (Store, error) { return silent{}, nil })
	require.NoError(t, err)
	assert.EqualError(t, store.Get(t.Context(), "a", io.Discard), "the storage has not answered for 1ms")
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

func TestErrorsLoseTheirCredentials(t *testing.T) {
	t.Setenv("AWS_SECRET_ACCESS_KEY", "from/env")
	c := newCensor(Config{Secrets: map[string]string{pb.SecretConnectionString: "AccountName=lab;AccountKey=k+y=="}})
	assert.EqualError(t, c.clean(errors.New("lab: k+y== or k%2By%3D%3D,\n\tfrom/env at http://a/b?sv=1&sig=other&x")),
		"lab: [hidden] or [hidden], [hidden] at http://a/b?sv=1&sig=[hidden]&x")
}

// The stand-in for muster-sync shows what other processes could read of it.
func TestTheHelperIsStartedWithNoCredential(t *testing.T) {
	cfg, dir := Config{Block: &pb.CheckpointStorage{Type: "s3"}, Secrets: map[string]string{pb.SecretSecretKey: "hunter2"}}, t.TempDir()
	t.Setenv("PATH", dir)
	t.Setenv("AWS_SECRET_ACCESS_KEY", "hunter3")
	_, err := Open(t.Context(), cfg)
	require.EqualError(t, err, "storage of type s3 needs the program muster-sync, beside muster or on PATH")

	script := "#!/bin/sh\n{ echo \"$@\"; export -p; [ -S /dev/stdin ] && echo socket; } >\"$0.seen\"\nread -r greeting\n"
	require.NoError(t, os.WriteFile(filepath.Join(dir, helperName), []byte(script), 0o700))
	store, err := Open(t.Context(), cfg)
	if err == nil {
		assert.Error(t, store.Put(t.Context(), "a", 0, strings.NewReader("")), "a helper that dies has stored nothing")
		require.NoError(t, store.Close())
	}
	seen, err := os.ReadFile(filepath.Join(dir, helperName+".seen"))
	require.NoError(t, err)
	assert.True(t, strings.HasPrefix(string(seen), "serve\n"))
	assert.NotContains(t, string(seen), "hunter")
	assert.True(t, strings.HasSuffix(string(seen), "\nsocket\n"), "others can open a pipe through /proc")
}

func TestPaths(t *testing.T) {
	for want, block := range map[string]*pb.CheckpointStorage{
		"/mnt":                    {Type: "shared_fs", HostPath: "/mnt/"},
		"/mnt/a":                  {Type: "shared_fs", HostPath: "/mnt", StoragePath: "/mnt/a/"},
		"/mnt/b":                  {Type: "shared_fs", HostPath: "/mnt", StoragePath: "../mnt/b"},
		"/c":                      {Type: "shared_fs", HostPath: "/", StoragePath: "c"},
		"s3://b/p":                {Type: "s3", Bucket: "b", Prefix: "/p/"},
		"az://c":                  {Type: "azure", Container: "c"},
		"webhdfs://a:9870/p/runs": {Type: "hdfs", HdfsUrl: "http://a:9870/;http://b", HdfsPath: "/p/runs"},
	} {
		assert.Equal(t, want, Config{Block: block}.String())
	}
	layout := Layout{0xabc, &pb.Job{Serial: 7, Spec: &pb.JobSpec{Id: "a"}}}
	assert.Equal(t, "0000000000000abc/tensorboard/experiment/default/trial/a", layout.TensorBoard())
	layout.Job.Spec.ExperimentName, layout.Job.Spec.CheckpointStorage = "..", &pb.CheckpointStorage{Trial: "x/y: z"}
	assert.Equal(t, "0000000000000abc/outputs/experiment/.%2E/trial/x%2Fy%3A%20z/7/n1", layout.Node("n1"))
	long := strings.Repeat("é", 200)
	assert.Len(t, segment(long), 200)
	assert.NotEqual(t, segment(long), segment(long+"2"))
}
