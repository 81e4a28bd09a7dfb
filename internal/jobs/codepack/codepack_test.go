package codepack

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func folderOf(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	return dir
}

func pack(t *testing.T, source string) []byte {
	var archive bytes.Buffer
	require.NoError(t, Pack(t.Context(), &archive, source, Options{}))
	return archive.Bytes()
}

func unpack(t *testing.T, archive []byte) (dir string, names []string) {
	dir = t.TempDir()
	require.NoError(t, Check(bytes.NewReader(archive)))
	require.NoError(t, Unpack(bytes.NewReader(archive), dir))
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if !entry.IsDir() {
			names = append(names, name)
		}
		return err
	}))
	return dir, names
}

func TestAFolderSurvivesTheTrip(t *testing.T) {
	source := folderOf(t, map[string]string{"run.sh": "echo", "lib/größe.py": "x = 1", "..odd": ""})
	require.NoError(t, os.Chmod(filepath.Join(source, "run.sh"), 0o700))
	require.NoError(t, os.Mkdir(filepath.Join(source, "empty"), 0o755))
	require.NoError(t, os.Symlink("../run.sh", filepath.Join(source, "lib", "again")))
	require.NoError(t, syscall.Mkfifo(filepath.Join(source, "pipe"), 0o644))

	dir, names := unpack(t, pack(t, source))
	assert.Equal(t, []string{"..odd", "lib/again", "lib/größe.py", "run.sh"}, names)
	assert.DirExists(t, filepath.Join(dir, "empty"))
	text, err := os.ReadFile(filepath.Join(dir, "lib", "again"))
	require.NoError(t, err)
	assert.Equal(t, "echo", string(text))
	info, err := os.Stat(filepath.Join(dir, "run.sh"))
	require.NoError(t, err)
	assert.NotZero(t, info.Mode()&0o100)

	_, names = unpack(t, pack(t, filepath.Join(source, "run.sh")))
	assert.Equal(t, []string{"run.sh"}, names)
}

func TestTimesAndPermissionsDoNotChangeTheArchive(t *testing.T) {
	files := map[string]string{"a": "1", "b/c": "2", "d": "3"}
	other := folderOf(t, files)
	require.NoError(t, os.Chtimes(filepath.Join(other, "a"), time.Unix(1, 0), time.Unix(1, 0)))
	require.NoError(t, os.Chmod(filepath.Join(other, "d"), 0o600))
	assert.Equal(t, pack(t, folderOf(t, files)), pack(t, other))
}

func TestIgnoreFiles(t *testing.T) {
	_, names := unpack(t, pack(t, folderOf(t, map[string]string{
		".amlignore": "\ufeff*.pt\r\n!keep.pt\r\ndata/\r\n", ".gitignore": "*.py\n", ".git/HEAD": "",
		"a.py": "", "a.pt": "", "keep.pt": "", "data/x": "", "x.tmp": "",
		"sub/.gitignore": "*.tmp\n", "sub/x.tmp": "", "sub/b.pt": "", "sub/data": "",
	})))
	assert.Equal(t, []string{".amlignore", ".gitignore", "a.py", "keep.pt", "sub/.gitignore", "sub/data", "x.tmp"},
		names)
}

func TestIgnoreFilesAboveTheCodeApplyWithinItsRepository(t *testing.T) {
	outer := folderOf(t, map[string]string{
		".gitignore": "*.py\n", "repo/.git/info/exclude": "mine\n",
		"repo/.gitignore": "*.env\n/lab/src/big/\n/a.py\nbuild/\n", "repo/lab/.gitignore": "src/*.tmp\n",
		"repo/lab/src/.gitignore": "!kept.env\n", "repo/lab/src/a.py": "", "repo/lab/src/local.env": "",
		"repo/lab/src/kept.env": "", "repo/lab/src/big/x": "", "repo/lab/src/x.tmp": "", "repo/lab/src/mine": "",
		"repo/build/out/b.py": "", "repo/build/out/local.env": "",
	})
	require.NoError(t, os.Symlink("repo/lab/src", filepath.Join(outer, "link")))
	for code, want := range map[string][]string{
		"repo/lab/src": {".gitignore", "a.py", "kept.env"}, "link": {".gitignore", "a.py", "kept.env"},
		"repo/build/out": {"b.py"},
	} {
		_, names := unpack(t, pack(t, filepath.Join(outer, code)))
		assert.Equal(t, want, names, code)
	}
}

func TestInputsArriveWhole(t *testing.T) {
	source := folderOf(t, map[string]string{
		".gitignore": "*.csv\nsets/\n", "other.csv": "", "data/a.txt": "", "data/b.csv": "", "data2/c.csv": "",
		"sets/one/d": "", "sets/two/e": "", "sets/three/f": "",
	})
	require.NoError(t, os.Symlink("sets/two", filepath.Join(source, "latest")))
	var archive bytes.Buffer
	require.NoError(t, Pack(t.Context(), &archive, source, Options{Inputs: map[string]*pb.JobData{
		"a": {Path: "./data/"}, "b": {Path: "sets/one"}, "c": {Path: "latest"}, "all": {Path: "."},
		"rate": {Value: "1"},
	}}))
	_, names := unpack(t, archive.Bytes())
	assert.Equal(t, []string{".gitignore", "data/a.txt", "data/b.csv", "latest", "sets/one/d", "sets/two/e"}, names)
}

func TestPackRefusesWhatUnpackWould(t *testing.T) {
	source := folderOf(t, map[string]string{"big": ""})
	require.NoError(t, os.Symlink("/usr/bin/python3", filepath.Join(source, "python")))
	assert.ErrorContains(t, Pack(t.Context(), new(bytes.Buffer), source, Options{}),
		`the link "python" leads to "/usr/bin/python3"`)
	require.NoError(t, os.Truncate(filepath.Join(source, "big"), MaxBytes+1))
	assert.ErrorContains(t, Pack(t.Context(), new(bytes.Buffer), source, Options{}),
		`"big" (256 MiB) takes the code past its limit of 256 MiB`)
}

// headersOnly is an archive whose files have no content, whatever size they claim.
func headersOnly(t *testing.T, entries ...tar.Header) []byte {
	var archive bytes.Buffer
	zipped, _ := gzip.NewWriterLevel(&archive, gzip.BestSpeed)
	w := tar.NewWriter(zipped)
	for _, entry := range entries {
		require.NoError(t, w.WriteHeader(&entry))
	}
	require.NoError(t, zipped.Close())
	return archive.Bytes()
}

func TestBadArchivesAreRefusedAndTouchNothingOutside(t *testing.T) {
	link := func(name, target string) tar.Header {
		return tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}
	}
	sound := headersOnly(t, tar.Header{Name: "a"})
	for _, bad := range []struct {
		archive []byte
		want    string
	}{
		{headersOnly(t, tar.Header{Name: "../out"}), `"../out" leaves the job's folder`},
		{headersOnly(t, tar.Header{Name: "a/../../out"}), "leaves"},
		{headersOnly(t, tar.Header{Name: "/out"}), "leaves"},
		{headersOnly(t, link("up", "..")), `the link "up"`},
		{headersOnly(t, link("a/up", "../../out")), `the link "a/up"`},
		{headersOnly(t, link("here", "."), link("up", "here/..")), `the link "up"`},
		{headersOnly(t, link("here", "."), link("here/up", "..")), `"here" is used twice`},
		{headersOnly(t, link("here/up", ".."), link("here", ".")), `"here" is used twice`},
		{headersOnly(t, tar.Header{Name: "a"}, tar.Header{Name: "./a"}), `"a" is used twice`},
		{
			headersOnly(t, tar.Header{Typeflag: tar.TypeLink, Name: "hard", Linkname: "../out"}),
			"not a file, folder or symbolic link",
		},
		{headersOnly(t, tar.Header{Typeflag: tar.TypeFifo, Name: "pipe"}), "not a file, folder or symbolic link"},
		{headersOnly(t, tar.Header{Name: strings.Repeat("n", 256)}), "too long"},
		{headersOnly(t, tar.Header{Name: "bomb", Size: 1 << 40}), `"bomb" (1.0 TiB) takes the code past its limit`},
		{sound[:len(sound)-4], "not a complete gzipped tar"},
		{[]byte("PK\x03\x04 is a zip"), "not a complete gzipped tar"},
	} {
		outer := t.TempDir()
		dir := filepath.Join(outer, "code")
		require.NoError(t, os.Mkdir(dir, 0o755))
		assert.ErrorContains(t, Check(bytes.NewReader(bad.archive)), bad.want)
		assert.ErrorContains(t, Unpack(bytes.NewReader(bad.archive), dir), bad.want)
		beside, err := os.ReadDir(outer)
		require.NoError(t, err)
		assert.Len(t, beside, 1)
	}
}

func TestLimitsAreSums(t *testing.T) {
	c := newContents()
	require.NoError(t, c.admit(&tar.Header{Typeflag: tar.TypeReg, Name: "a", Size: MaxBytes}))
	assert.ErrorContains(t, c.admit(&tar.Header{Typeflag: tar.TypeReg, Name: "b", Size: 1}), "past its limit")
	for i := range maxEntries - 1 {
		require.NoError(t, c.admit(&tar.Header{Typeflag: tar.TypeDir, Name: fmt.Sprint(i)}))
	}
	assert.ErrorContains(t, c.admit(&tar.Header{Typeflag: tar.TypeDir, Name: "more"}), "100000 files and folders")
}
