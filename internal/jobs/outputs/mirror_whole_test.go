package outputs

import (
	"archive/zip"
	"bytes"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func zipOf(t *testing.T, members ...string) string {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for _, content := range members {
		file, err := w.CreateHeader(&zip.FileHeader{Name: "data.pkl", Method: zip.Store})
		require.NoError(t, err)
		_, err = file.Write([]byte(content))
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return archive.String()
}

// age makes a file one that has lain still.
func (l *lab) age(name string) {
	require.NoError(l.t, os.Chtimes(filepath.Join(l.from, name), time.Time{}, time.Now().Add(-2*time.Hour)))
}

func (l *lab) contents(m *Mirror) (names []string) {
	store, err := m.Open(l.t.Context())
	require.NoError(l.t, err)
	defer store.Close()
	files, listed, err := Contents(l.t.Context(), store, m.To)
	require.NoError(l.t, err)
	if !listed {
		return []string{"no manifest"}
	}
	for _, file := range files {
		names = append(names, file.Name)
	}
	return names
}

func TestWhichFilesCountAsCutOff(t *testing.T) {
	block, sqlite := strings.Repeat("a", tailBytes), "SQLite format 3\x00"
	small, large := zipOf(t, "small"), zipOf(t, strings.Repeat("large", 100))
	weights := strings.Repeat("w", 100_000)
	for name, test := range map[string]struct {
		was, is string
		doubt   Doubt
		cut     bool
	}{
		"shorter, after a clean end":   {"whole", "new", NoDoubt, false},
		"shorter":                      {"whole", "new", SomeDoubt, true},
		"longer, saved on the signal":  {"whole", "a longer one", SomeDoubt, false},
		"longer, at a crash":           {"whole", "a longer one", StrongDoubt, true},
		"as long, at a crash":          {"whole", "other", StrongDoubt, false},
		"as long, and still open":      {"whole", "other", Interrupted, true},
		"half overwritten in place":    {block + block, "x" + block[1:] + block, StrongDoubt, true},
		"overwritten to its end":       {block + block, block + block[1:] + "x", StrongDoubt, false},
		"a database":                   {sqlite + "rows", sqlite + "ROWS and more", Interrupted, false},
		"half a copy of a database":    {sqlite + "rows", sqlite + "R", Interrupted, true},
		"appended to":                  {"whole", "whole and more", Interrupted, false},
		"a whole archive":              {small, large, StrongDoubt, false},
		"an archive with no directory": {small, large[:400], NoDoubt, true},
		"an archive that lacks some":   {large, small, SomeDoubt, true},
		"an archive a little shorter":  {zipOf(t, "seed 1000", weights), zipOf(t, "seed 7", weights), StrongDoubt, false},
		"one without its last member":  {zipOf(t, weights, "bias"), zipOf(t, weights), SomeDoubt, true},
	} {
		l := newLab(t)
		l.write("a.pt", test.was)
		l.age("a.pt")
		l.copy(l.mirror(), 0)
		l.write("a.pt", test.is)
		m := l.mirror()
		m.SetCutOff(m.FindCutOff(func(Change) Doubt { return test.doubt }))
		l.copy(m, 0)
		want := map[string]string{"a.pt": test.is}
		if test.cut {
			want = map[string]string{"a.pt": test.was, "a.pt" + CutOffSuffix: test.is}
		}
		assert.Equal(t, want, l.stored(), name)
	}
}

func TestWholeJSONIsNotCutOff(t *testing.T) {
	l := newLab(t)
	m := l.mirror()
	l.write("state.json", `{"loss": 0.125}`)
	l.copy(m, 0)
	for text, cut := range map[string]bool{`{"loss": 0.1}`: false, `{"loss": 0.0625}`: false, `{"lo`: true, ``: true} {
		l.write("state.json", text)
		assert.Equal(t, cut, len(m.FindCutOff(func(Change) Doubt { return StrongDoubt })) > 0, text)
	}
}

func TestAFileThatNeverLiesStillIsNamed(t *testing.T) {
	l := newLab(t)
	m := l.mirror()
	l.write("hot.pt", "whole")
	l.copy(m, 0)
	var tally Tally
	for i := range behindAfterPasses {
		assert.Empty(t, tally.Behind)
		l.write("hot.pt", strings.Repeat("x", i+1))
		l.write("metrics.csv", strings.Repeat("row\n", i+1))
		tally = l.copy(m, time.Hour)
	}
	assert.Contains(t, tally.Behind, "hot.pt")
	assert.Equal(t, []string{"hot.pt"}, l.copy(m, time.Hour).Behind,
		"a file that has no whole version is sent as it is")
	assert.Equal(t, map[string]string{"hot.pt": "whole", "metrics.csv": "row\nrow\nrow\n"}, l.stored())
	l.age("hot.pt")
	assert.Empty(t, l.copy(m, time.Hour).Behind)
}

func TestTheManifestNeverHasLessThanACheckpoint(t *testing.T) {
	l := newLab(t)
	m := l.mirror()
	m.Manifest = true
	l.write("1.pt", "one")
	require.NoError(t, m.Inherit())
	l.write("1.pt", "new")
	l.write("other", "x")
	l.age("other")
	l.copy(m, time.Hour)
	assert.Equal(t, []string{"no manifest"}, l.contents(m), "what it inherited is not stored yet")
	l.age("1.pt")
	assert.True(t, l.copy(m, time.Hour).Published)
	assert.Equal(t, []string{"1.pt", "other"}, l.contents(m))

	l.write("2.pt", "two")
	require.NoError(t, os.Remove(filepath.Join(l.from, "1.pt")))
	l.copy(m, time.Hour)
	assert.Equal(t, []string{"1.pt", "other"}, l.contents(m), "its successor is not stored yet")
	l.copy(m, 0)
	assert.Equal(t, []string{"2.pt", "other"}, l.contents(m))
	assert.Contains(t, l.stored(), "1.pt")
}

func interrupted(Change) Doubt { return Interrupted }

func TestALargeFileThatIsHeldOpenAndAppendedToIsKeptUpWith(t *testing.T) {
	l := newLab(t)
	m := l.mirror()
	file, err := os.Create(filepath.Join(l.from, "predictions.jsonl"))
	require.NoError(t, err)
	defer file.Close()
	size := int64(2*summedBytes + 1000)
	addRow := func() {
		_, err := file.WriteAt([]byte("row\n"), size)
		assert.NoError(t, err)
		size += 4
	}
	addRow()
	l.copy(m, 0)

	addRow()
	want := size
	l.onPut = func(_ string, from io.Reader) (io.Reader, error) {
		addRow()
		return from, nil
	}
	assert.Equal(t, want, l.copy(m, time.Hour).Bytes, "it is sent, though it grows meanwhile")
	assert.Empty(t, l.mirror().FindCutOff(interrupted))

	for where, offset := range map[string]int64{"head": 0, "tail": want - 5} {
		was := make([]byte, 1)
		_, err = file.ReadAt(was, offset)
		require.NoError(t, err)
		_, err = file.WriteAt([]byte("x"), offset)
		require.NoError(t, err)
		assert.Len(t, m.FindCutOff(interrupted), 1, "its %s was overwritten", where)
		_, err = file.WriteAt(was, offset)
		require.NoError(t, err)
	}
	require.NoError(t, file.Truncate(want))
	_, err = file.WriteAt([]byte("x"), summedBytes+1)
	require.NoError(t, err)
	l.age("predictions.jsonl")
	assert.Len(t, m.FindCutOff(interrupted), 1, "its middle was overwritten, and it has not grown")
}

func TestTheChangedFilesOfAFolderAreCutOffTogether(t *testing.T) {
	l := newLab(t)
	m := l.mirror()
	require.NoError(t, os.Mkdir(filepath.Join(l.from, "other"), 0o700))
	for _, name := range []string{"weights", "state.json", "config", "rows.csv", "other/weights"} {
		l.write(name, "step 9")
		l.age(name)
	}
	l.copy(m, 0)
	l.write("weights", "STEP X")
	l.write("other/weights", "STEP X")
	l.write("rows.csv", "step 9, step 10")
	crashed := func(Change) Doubt { return StrongDoubt }
	assert.Empty(t, m.FindCutOff(crashed))
	l.write("state.json", "step 10")
	assert.Equal(t, []string{"state.json", "weights"}, m.FindCutOff(crashed))

	l.write("config", zipOf(t, "config")[:40])
	assert.Equal(t, []string{"config"}, m.FindCutOff(func(Change) Doubt { return NoDoubt }), "after a clean end")
}

func TestABrokenArchiveUnderANewNameTakesNoCheckpointsPlace(t *testing.T) {
	archive := zipOf(t, strings.Repeat("weights", 100))
	for _, when := range []string{"unclean end", "part of it was sent", "clean end"} {
		l := newLab(t)
		m := l.mirror()
		m.Manifest = true
		l.write("100.pt", archive)
		l.copy(m, 0)
		if when == "part of it was sent" {
			for range behindAfterPasses + 1 {
				l.write("200.pt", "")
				l.copy(m, time.Hour)
			}
			require.Contains(t, l.contents(m), "200.pt")
		}
		require.NoError(t, os.Remove(filepath.Join(l.from, "100.pt")))
		l.write("200.pt", archive[:400])
		doubt := SomeDoubt
		if when == "clean end" {
			doubt = NoDoubt
		}
		m.SetCutOff(m.FindCutOff(func(Change) Doubt { return doubt }))
		neverWhole, deleted := m.Gaps(false)
		l.copy(m, 0)
		if when == "clean end" {
			assert.Empty(t, append(neverWhole, deleted...))
			assert.Equal(t, []string{"200.pt"}, l.contents(m))
			continue
		}
		assert.Equal(t, [][]string{{"200.pt"}, {"100.pt"}}, [][]string{neverWhole, deleted}, when)
		assert.Equal(t, []string{"100.pt"}, l.contents(m), when)
		assert.Equal(t, archive[:400], l.stored()["200.pt"+CutOffSuffix], when)
		assert.Empty(t, l.stored()["200.pt"], when)
	}
}

func TestWhichNewFilesCountAsCutOff(t *testing.T) {
	usual := strings.Repeat("weights", 100)
	for _, test := range []struct {
		name, content string
		doubt         Doubt
		cut           bool
	}{
		{"other.bin", usual, Interrupted, true},
		{"other.bin", "small", StrongDoubt, false},
		{"other.pt", zipOf(t, "whole"), Interrupted, false},
		{"metrics.csv", "row", Interrupted, false},
		{"runs.db-wal", "pages", Interrupted, false},
		{"step-200.bin", usual[:300], StrongDoubt, true},
		{"step-200.bin", usual[2:], StrongDoubt, false},
		{"step-200.bin", usual[:300], SomeDoubt, false},
	} {
		l := newLab(t)
		l.write("step-100.bin", usual)
		l.copy(l.mirror(), 0)
		l.write(test.name, test.content)
		cut := l.mirror().FindCutOff(func(Change) Doubt { return test.doubt })
		assert.Equal(t, test.cut, len(cut) > 0, "%s of %d bytes, doubt %d", test.name, len(test.content), test.doubt)
	}
}

// holdOpen overwrites the beginning of a file, and leaves it open.
func (l *lab) holdOpen(name, content string) *os.File {
	if runtime.GOOS != "linux" {
		l.t.Skip("only Linux tells which files are open")
	}
	file, err := os.OpenFile(filepath.Join(l.from, name), os.O_WRONLY, 0)
	require.NoError(l.t, err)
	l.t.Cleanup(func() { _ = file.Close() })
	_, err = file.WriteString(content)
	require.NoError(l.t, err)
	return file
}

func TestAFileThatIsKeptOpenIsCutOffWithoutItsFolder(t *testing.T) {
	l := newLab(t)
	m := l.mirror()
	for _, name := range []string{"buffer.h5", "last.bin"} {
		l.write(name, "step 1")
		l.age(name)
	}
	l.copy(m, 0)
	file := l.holdOpen("buffer.h5", "STEP")
	for range behindAfterPasses {
		l.copy(m, time.Hour)
	}
	l.write("last.bin", "step 2")
	require.NoError(t, file.Close())
	assert.Equal(t, []string{"buffer.h5"}, m.FindCutOff(func(Change) Doubt { return SomeDoubt }))
}

func TestAnInheritedFileIsNotStoredWhileItIsBeingRewritten(t *testing.T) {
	l := newLab(t)
	m := l.mirror()
	m.Manifest = true
	l.write("last.bin", "step 1")
	l.age("last.bin")
	require.NoError(t, m.Inherit())
	l.holdOpen("last.bin", "STEP")
	for range 2 * behindAfterPasses {
		assert.False(t, l.copy(m, time.Hour).Published)
	}
	assert.NotContains(t, l.stored(), "last.bin")
}

func TestALinkKeepsItsTargetUntilTheNewOneIsStored(t *testing.T) {
	l := newLab(t)
	m := l.mirror()
	m.Manifest = true
	save := func(folder string) {
		require.NoError(t, os.Mkdir(filepath.Join(l.from, folder), 0o700))
		l.write(folder+"/weights", folder)
		require.NoError(t, os.RemoveAll(filepath.Join(l.from, "latest")))
		require.NoError(t, os.Symlink(filepath.Join(l.from, folder), filepath.Join(l.from, "latest")))
	}
	manifest := func() string {
		text, err := os.ReadFile(filepath.Join(l.host, "to", ManifestName))
		require.NoError(t, err)
		return string(text)
	}
	save("step-1")
	l.copy(m, 0)
	save("step-2")
	l.copy(m, time.Hour)
	assert.Contains(t, manifest(), `"link":"step-1"`)
	l.copy(m, 0)
	assert.Contains(t, manifest(), `"link":"step-2"`)
}
