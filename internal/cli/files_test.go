package cli

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/cli/clikit"
)

// numbered repeats a format, which is given 1 and 0, then 2 and 1, and so on.
func numbered(n int, format string) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, format, i+1, i)
	}
	return text.String()
}

// It measures the allocations of the whole process, so it is not parallel.
func TestACostlyFileIsRefusedBeforeItIsExpanded(t *testing.T) {
	const (
		job      = "job submit --dry-run file"
		config   = "serve --config-file file"
		schedule = "chaos --schedule file"
		source   = "import --endpoints 127.0.0.1:1 --from https://127.0.0.1:1 "
		// huge stands for a sparse file of 1 GiB.
		huge         = ""
		maxAllocated = 48 << 20
	)
	repeated := strings.Repeat("key: 1\n", 10_000)
	aliases := "a0: &a0 x\n" + numbered(30, "a%[1]d: &a%[1]d [*a%[2]d, *a%[2]d, *a%[2]d]\n")
	merges := "a0: &a0 {k: v}\n" + numbered(30, "a%[1]d: &a%[1]d {<<: [*a%[2]d, *a%[2]d, *a%[2]d]}\n")
	longAliases := "description: &d " + strings.Repeat("x", 1<<19) + "\ntags:\n" + numbered(5000, "  t%[1]d: *d\n")
	deep := strings.Repeat("[", 9000) + strings.Repeat("]", 9000)
	references := "inputs:\n" + numbered(3000, "  in%[1]d: 1\n") + "command: " + numbered(10_000, "${{inputs.x%[1]d}} ")

	t.Chdir(t.TempDir())
	require.NoError(t, os.Mkdir("code", 0o700))
	require.NoError(t, os.WriteFile("job.yml", []byte("command: ls\ncode: code\n"), 0o600))
	require.NoError(t, os.Symlink("../file", "code/.amlignore"))
	require.NoError(t, os.WriteFile("one-file.yml", []byte("command: ls\ncode: file\n"), 0o600))
	for _, c := range []struct{ args, text, cause string }{
		{job, repeated, `line 2: mapping key "key" already defined at line 1`},
		{job, "{" + strings.Repeat(`"key":1,`, 10_000) + `"key":1}`, "already defined"},
		{job, aliases, "counting each use of an alias"},
		{job, merges, "counting each use of an alias"},
		{job, longAliases, "more than 4 MiB of text"},
		{job, deep, "nested more than 64 deep"},
		{job, "tags: " + deep, "nested more than 64 deep"},
		{job, strings.Repeat("[", 1<<19), "max depth"},
		{job, `{"inputs": {"` + strings.Repeat("k", 1<<19) + `": {}}}`, "a key has 524288 bytes"},
		{job, numbered(20_000, "key%[1]d: 1\n"), `unknown key "key1"`},
		{job, references, "refers to ${{inputs.x1}}"},
		{job, huge, "at most 1 MiB"},
		{"job submit --dry-run job.yml", huge, ".amlignore is too large"},
		{"job submit --dry-run one-file.yml", huge, "past its limit of 256 MiB"},
		{"job download id --endpoints 127.0.0.1:1 --storage file", repeated, "already defined"},
		{config, repeated, "already defined"},
		{config, merges, "counting each use of an alias"},
		{config, numbered(20_000, "key%[1]d: 1\n"), "more than 2000 keys and values"},
		{config, huge, "at most 1 MiB"},
		{schedule, "- {" + strings.Repeat("for: 1s, ", 10_000) + "}", `"for" is given twice`},
		{schedule, "- " + strings.ReplaceAll(aliases, "\n", "\n  "), `a step has no "a0"`},
		{schedule, strings.Repeat("[", 1<<19), "max depth"},
		{schedule, huge, "at most 1 MiB"},
		{"get key --endpoints 127.0.0.1:1 --user u --password-file file", huge, "at most 1 MiB"},
		{source + "--from-cacert file", huge, "larger than 16 MiB"},
		{source + "--from-cert file --from-key file", huge, "larger than 16 MiB"},
		{"snapshot status file", huge, "not a muster snapshot"},
	} {
		require.NoError(t, os.WriteFile("file", []byte(c.text), 0o600))
		if c.text == huge {
			require.NoError(t, os.Truncate("file", 1<<30))
		}
		var stderr strings.Builder
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		status := Main(t.Context(), strings.Fields(c.args), nil, t.Output(), &stderr)
		runtime.ReadMemStats(&after)
		assert.Equal(t, clikit.ExitBadInput, status, c.args)
		assert.Contains(t, stderr.String(), c.cause, c.args)
		assert.Less(t, stderr.Len(), 10<<10, "%s: %s", c.args, c.cause)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(maxAllocated), "%s: %s", c.args, c.cause)
	}
}
