package workspace

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/codepack"
	pb "github.com/muster/muster/proto/muster/v1"
)

func write(t *testing.T, path, text string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
}

func list(t *testing.T, d Dir, path string) (files []*pb.FileInfo) {
	for after := []byte(nil); ; after = files[len(files)-1].GetPath() {
		page, err := d.Answer(&pb.FileQuery{Path: []byte(path), Query: &pb.FileQuery_List{List: &pb.ListFiles{After: after}}})
		require.NoError(t, err)
		if files = append(files, page.GetFiles()...); !page.GetMore() {
			return files
		}
	}
}

func readAll(d Dir, path string) (string, error) {
	answer, err := d.Answer(&pb.FileQuery{Path: []byte(path), Query: &pb.FileQuery_Read{Read: &pb.ReadFile{Length: 100}}})
	return string(answer.GetData()), err
}

func TestPagesHoldEveryFileOnce(t *testing.T) {
	d := Of(t.TempDir(), "job", 1)
	var want, got []string
	for _, folder := range []string{"a", "a.b"} { // by whole paths "a.b/" would come first
		for i := range pageFiles/2 + 200 {
			want = append(want, fmt.Sprintf("ranks/%s/%04d", folder, i))
			write(t, d.join(want[len(want)-1]), "")
		}
	}
	for _, file := range list(t, d, RanksDir) {
		got = append(got, string(file.GetPath()))
	}
	assert.Equal(t, want, got)
	assert.Empty(t, list(t, d, "missing"))
}

func TestNothingOutsideTheWorkspaceIsServed(t *testing.T) {
	work := t.TempDir()
	d := Of(work, "job", 1)
	write(t, filepath.Join(work, "secret"), "secret")
	write(t, d.join("m", "real"), "weights")
	for name, target := range map[string]string{
		"absolute": filepath.Join(work, "secret"), "relative": "../../../secret", "folder": "../../..", "loop": ".", "latest": "real",
	} {
		require.NoError(t, os.Symlink(target, d.join("m", name)))
	}
	require.NoError(t, syscall.Mkfifo(d.join("m", "pipe"), 0o644))

	var readable []string
	for _, file := range list(t, d, "m") {
		if file.GetProblem() == "" {
			readable = append(readable, string(file.GetPath()))
		}
	}
	assert.Equal(t, []string{"m/latest", "m/real"}, readable)
	text, err := readAll(d, "m/latest")
	require.NoError(t, err)
	assert.Equal(t, "weights", text)
	for _, path := range []string{"m/absolute", "m/relative", "m/folder/secret", "../../secret", filepath.Join(work, "secret"), "m/pipe", "m"} {
		text, err := readAll(d, path)
		assert.Equal(t, pb.Code_CODE_INVALID, pb.AsError(err).GetCode(), path)
		assert.Empty(t, text)
	}
}

type fixedCode []byte

func (f fixedCode) GetCode(_ context.Context, _ string, to io.Writer) error {
	_, err := to.Write(f)
	return err
}

func TestCodeAppearsWholeOrNotAtAll(t *testing.T) {
	var archive bytes.Buffer
	w := codepack.NewWriter(&archive)
	require.NoError(t, w.File("train.py", 0, 4, strings.NewReader("pass")))
	require.NoError(t, w.Close())
	name := func(archive []byte) *pb.JobCode {
		code, err := codepack.Name(bytes.NewReader(archive))
		require.NoError(t, err)
		return code
	}
	whole, cut := archive.Bytes(), archive.Bytes()[:archive.Len()-2]

	d := Of(t.TempDir(), "job", 1)
	assert.ErrorContains(t, d.FetchCode(t.Context(), fixedCode(cut), "job", name(whole)), "arrived with SHA-256")
	assert.ErrorContains(t, d.FetchCode(t.Context(), fixedCode(cut), "job", name(cut)), "cannot unpack")
	assert.Empty(t, list(t, d, "."))

	require.NoError(t, d.FetchCode(t.Context(), fixedCode(whole), "job", name(whole)))
	write(t, filepath.Join(d.Code(), "checkpoint"), "")
	require.NoError(t, d.FetchCode(t.Context(), fixedCode(nil), "job", name(whole)))
	assert.Len(t, list(t, d, "."), 2, "a second attempt keeps what the first wrote")
}

func TestExpand(t *testing.T) {
	spec := &pb.JobSpec{
		Inputs:  map[string]*pb.JobData{"lr": {Value: "${{inputs.in}}"}, "in": {Path: "conf/a"}, "url": {Path: "s3://b/k"}},
		Outputs: map[string]*pb.JobData{"model": {}, "far": {Path: "/mnt/x"}},
	}
	assert.Equal(t, "${{inputs.in}} /w/code/conf/a s3://b/k /w/code/outputs/model /mnt/x ${{inputs.no}} ${HOME}",
		Dir("/w").Expand("${{inputs.lr}} ${{ inputs.in }} ${{inputs.url}} ${{outputs.model}} ${{outputs.far}} ${{inputs.no}} ${HOME}", spec))
}

func TestOutputsWithAColonStayInTheWorkspace(t *testing.T) {
	spec := &pb.JobSpec{Outputs: map[string]*pb.JobData{"timed": {Path: "run/10:30"}, "url": {Path: "s3://b/k"}}}
	assert.Equal(t, "/w/code/run/10:30 /w/code/outputs/url", Dir("/w").Expand("${{outputs.timed}} ${{outputs.url}}", spec))
}

func TestListFindsWorkspacesAgain(t *testing.T) {
	work := t.TempDir()
	require.NoError(t, Of(work, "v1.2", 7).Prepare(0))
	found, err := List(work)
	require.NoError(t, err)
	assert.Equal(t, []Entry{{"v1.2", 7, Of(work, "v1.2", 7)}}, found)
}
