package clustertest

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	codeBlock = regexp.MustCompile("(?ms)^ *```.*?^ *```$")
	// notInAnchor is what GitHub drops from a heading to make its anchor.
	notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
	// A message names a page, and may name a section with an anchor or before it in quotes.
	pageMention = regexp.MustCompile(`(?:"([^"\n]+)" in )?\b(docs/[\w-]+\.md)(#[\w-]+)?`)
)

func anchorOf(heading string) string {
	return "#" + strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
}

// sourceFiles returns the text of the checkout's files by path, without what builds leave behind.
func sourceFiles(t *testing.T) map[string]string {
	t.Helper()
	checkout, files := os.DirFS(moduleRoot), map[string]string{}
	require.NoError(t, fs.WalkDir(checkout, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil || name == "." || name == ".ci":
			return err
		case entry.IsDir() && (strings.HasPrefix(entry.Name(), ".") || slices.Contains([]string{"bin", "dist", "build", "__pycache__"}, entry.Name())):
			return fs.SkipDir
		case !entry.Type().IsRegular():
			return nil
		}
		text, err := fs.ReadFile(checkout, name)
		files[name] = string(text)
		return err
	}))
	return files
}

func TestLinksAndMentionsOfPagesLeadSomewhere(t *testing.T) {
	t.Parallel()
	files, anchors := sourceFiles(t), map[string][]string{}
	for name, text := range files {
		if path.Ext(name) == ".md" {
			files[name] = codeBlock.ReplaceAllString(text, "")
			for _, heading := range allMatches(`(?m)^#+ (.*)`, files[name]) {
				anchors[name] = append(anchors[name], anchorOf(heading))
			}
		}
	}
	check := func(from, target, anchor string) {
		if _, err := os.Stat(path.Join(moduleRoot, target)); err != nil {
			t.Errorf("%s names %s, which does not exist", from, target)
		} else if len(anchor) > 1 && !slices.Contains(anchors[target], anchor) {
			t.Errorf("%s names %s%s, which is no section", from, target, anchor)
		}
	}
	for name, text := range files {
		for line := range strings.Lines(text) {
			if !strings.Contains(line, "docs/") {
				continue // the pattern is slow
			}
			for _, mention := range pageMention.FindAllStringSubmatch(line, -1) {
				check(name, mention[2], mention[3])
				check(name, mention[2], anchorOf(strings.TrimSuffix(mention[1], `\`)))
			}
		}
		if path.Ext(name) != ".md" {
			continue
		}
		for _, link := range allMatches(`(?:\]\(|\bsrc(?:set)?=")([^):" ]+)[)"]`, text) {
			target, anchor, _ := strings.Cut(link, "#")
			if target == "" {
				target = path.Base(name)
			}
			check(name, path.Join(path.Dir(name), target), "#"+anchor)
		}
		if path.Dir(name) == "docs" {
			assert.Contains(t, files["README.md"], "]("+name+")", "the README's table lacks a page")
		}
	}
}
