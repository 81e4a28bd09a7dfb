package codepack

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/git-pkgs/gitignore"

	"github.com/muster/muster/internal/util/textfile"
)

const maxIgnoreFileBytes = 4 * textfile.MiB

// ignoreRules are the ignore files that apply to the code.
type ignoreRules struct {
	// top is the Git repository that holds the code, or else the code. code is the path below it.
	top, code string
	matcher   *gitignore.Matcher
}

// ignoreFile has the patterns for a folder below top.
type ignoreFile struct {
	dir   string
	lines [][]byte
}

// newIgnoreRules reads the ignore files above the code, which is an absolute path without links.
func newIgnoreRules(code string) (*ignoreRules, error) {
	r := &ignoreRules{top: repositoryOf(code)}
	r.code = strings.TrimPrefix(filepath.ToSlash(strings.TrimPrefix(code, r.top)), "/")
	// .git may be a file, or missing.
	excluded, _ := textfile.Read(filepath.Join(r.top, ".git", "info", "exclude"), maxIgnoreFileBytes)
	above := []ignoreFile{{"", splitLines(excluded)}}
	dir := ""
	for part := range strings.FieldsFuncSeq(r.code, func(c rune) bool { return c == '/' }) {
		file, err := r.read(dir)
		if err != nil {
			return nil, err
		}
		above = append(above, file)
		dir = path.Join(dir, part)
	}
	// The user has asked for this folder, so a pattern that ignores the folder itself does not count.
	for {
		r.matcher = gitignore.New("")
		for i, file := range above {
			r.matcher.AddPatternsWithSource(bytes.Join(file.lines, []byte("\n")), file.dir, strconv.Itoa(i))
		}
		match := r.matcher.MatchDetail(r.code + "/")
		if r.code == "" || !match.Ignored {
			return r, nil
		}
		i, _ := strconv.Atoi(match.Source)
		above[i].lines[match.Line-1] = nil
	}
}

func repositoryOf(code string) string {
	for dir := code; ; dir = filepath.Dir(dir) {
		if _, err := os.Lstat(filepath.Join(dir, ".git")); err == nil {
			return dir
		} else if dir == filepath.Dir(dir) {
			return code
		}
	}
}

func splitLines(text []byte) [][]byte {
	return bytes.Split(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), []byte("\n"))
}

func (r *ignoreRules) read(dir string) (ignoreFile, error) {
	for _, name := range []string{".amlignore", ".gitignore"} {
		patterns, err := textfile.Read(filepath.Join(r.top, filepath.FromSlash(dir), name), maxIgnoreFileBytes)
		if !errors.Is(err, fs.ErrNotExist) {
			return ignoreFile{dir, splitLines(patterns)}, err
		}
	}
	return ignoreFile{dir: dir}, nil
}

// enter adds the ignore file of a folder in the code.
func (r *ignoreRules) enter(dir string) error {
	file, err := r.read(path.Join(r.code, dir))
	r.matcher.AddPatterns(bytes.Join(file.lines, []byte("\n")), file.dir)
	return err
}

func (r *ignoreRules) ignores(name string, isDir bool) bool {
	return r.matcher.MatchPath(path.Join(r.code, name), isDir)
}
