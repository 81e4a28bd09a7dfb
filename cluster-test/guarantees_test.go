package clustertest

import (
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGuaranteesNameTestsThatExist(t *testing.T) {
	t.Parallel()
	const name = `((?:Test|Fuzz)[A-Z]\w*)`
	checkout, defined := os.DirFS(moduleRoot), map[string]bool{}
	require.NoError(t, fs.WalkDir(checkout, ".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, "_test.go") {
			return err
		}
		source, err := fs.ReadFile(checkout, path)
		for _, test := range allMatches(`(?m)^func `+name+`\(`, string(source)) {
			defined[test] = true
		}
		return err
	}))

	page, err := fs.ReadFile(checkout, "docs/testing.md")
	require.NoError(t, err)
	named := allMatches(`\b`+name, string(page))
	require.NotEmpty(t, named)
	for _, test := range named {
		assert.True(t, defined[test], "docs/testing.md names %s, which does not exist", test)
	}
}
