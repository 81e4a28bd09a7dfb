package clustertest

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// shellBlocks returns the sh blocks of some pages, by the heading above them.
func shellBlocks(t *testing.T, pages ...string) map[string][]string {
	t.Helper()
	blocks := map[string][]string{}
	for _, page := range pages {
		var heading, fence, indent, block string
		for line := range strings.Lines(readRepoFile(t, page)) {
			bare := strings.TrimSpace(line)
			switch {
			case fence == "" && strings.HasPrefix(bare, "```"):
				fence, block = bare, ""
				indent, _, _ = strings.Cut(line, "`")
			case fence == "" && strings.HasPrefix(line, "#"):
				heading = strings.TrimLeft(bare, "# ")
			case bare == "```":
				if fence == "```sh" {
					blocks[heading] = append(blocks[heading], block)
				}
				fence = ""
			case fence != "":
				block += strings.TrimPrefix(line, indent)
			}
		}
	}
	return blocks
}

// procedures returns the commands of the operator's pages.
func procedures(t *testing.T) map[string][]string {
	t.Helper()
	return shellBlocks(t, "docs/operations.md", "docs/tls.md", "docs/security.md", "docs/monitoring.md")
}

func TestEveryProcedureOfTheManualIsFollowed(t *testing.T) {
	t.Parallel()
	files, err := filepath.Glob("*_test.go")
	require.NoError(t, err)
	followed := map[string]bool{
		"Docker": true, // It needs an engine. See compose_test.go.
	}
	for _, file := range files {
		source, err := os.ReadFile(file)
		require.NoError(t, err)
		for _, quoted := range allMatches(`\.(?:follow|step)\((".*?")\)`, string(source)) {
			heading, err := strconv.Unquote(quoted)
			require.NoError(t, err)
			followed[heading] = true
		}
	}
	for heading := range procedures(t) {
		assert.True(t, followed[heading], "no test follows the commands under %q", heading)
	}
}

func TestManualRunsACluster(t *testing.T) {
	t.Parallel()
	o := newOperator(t)
	require.Contains(t, o.follow("Running a cluster"), "Leader:")
	o.on(adminHost, "muster set greeting hello")
	o.stop("a")
	o.restart("a")
	require.Equal(t, "hello\n", o.on(adminHost, "muster get greeting --endpoints 10.0.0.1:2379 # until it serves"))
}
