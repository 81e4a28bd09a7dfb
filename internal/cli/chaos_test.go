package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/cli/clikit"
)

func TestChaosRefusesBadInput(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("bad.yaml", []byte("- kill-leader\n- kill-everyone\n"), 0o600))
	for args, says := range map[string]string{
		"--members 4":                                 "must be 3 or 5",
		"--duration 0":                                "more than zero",
		"--duration 11m":                              "limit of 10m",
		"--log-store paper":                           `"paper" is unknown`,
		"--log-store bolt --server-binary sh":         "does not go with",
		"--server-binary ./missing":                   "cannot run the server",
		"--schedule missing.yaml":                     "no such file",
		"--schedule bad.yaml":                         "schedule bad.yaml: line 2: there is no fault",
		"--schedule bad.yaml --duration 1s":           "leave out --duration",
		"--report " + filepath.Join("no", "dir.html"): "cannot write the report",
		"python":       "put -- before a command",
		"--service":    "give a command",
		"-- ./missing": "cannot run the command",
	} {
		var stderr strings.Builder
		assert.Equal(t, clikit.ExitBadInput, Main(t.Context(), strings.Fields("chaos "+args), nil, t.Output(), &stderr),
			args)
		assert.Contains(t, stderr.String(), says, args)
	}
}
