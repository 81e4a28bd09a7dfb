package synccli

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/helptest"
)

func TestUpListAndDown(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	from, to, host, file := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "mount"), filepath.Join(t.TempDir(), "experiment.yml")
	write := func(path, content string) { require.NoError(t, os.WriteFile(path, []byte(content), 0o600)) }
	write(file, fmt.Sprintf("searcher: {name: single}\ncheckpoint_storage: {type: shared_fs, host_path: %q}", host))
	run := func(ctx context.Context, args ...string) string {
		var output strings.Builder
		status := Main(ctx, nil, append(args, "--storage", file), &output, &output)
		return fmt.Sprint(status, " ", output.String())
	}
	ctx := t.Context()
	write(filepath.Join(from, "a\x1b[2J"), "abc")
	assert.Regexp(t, "^1 muster-sync: host_path: .* no such file", run(ctx, "up", from, "runs"))

	watching, stop := context.WithCancel(ctx)
	defer stop()
	watched := make(chan string, 1)
	go func() { watched <- run(watching, "up", from, "runs", "--every", "10ms") }()
	require.NoError(t, os.Mkdir(host, 0o700))
	require.Eventually(t, func() bool { return strings.HasPrefix(run(ctx, "list"), "0 ") }, time.Minute, 10*time.Millisecond)
	write(filepath.Join(from, "last"), "z")
	stop()
	assert.Regexp(t, "^0 ", <-watched)

	assert.Equal(t, "0 muster-sync: copied 0 files, 0 B\n", run(ctx, "up", from, "/runs/"))
	assert.Regexp(t, `^0 \S+Z +3 "a\\x1b\[2J"\n\S+Z +1 last\n$`, run(ctx, "list", host+"/runs"))
	assert.Equal(t, "0 muster-sync: copied 2 files, 4 B\n", run(ctx, "down", "runs", to))
	assert.Equal(t, "0 muster-sync: copied 0 files, 0 B\n", run(ctx, "down", "runs", to))
	assert.FileExists(t, filepath.Join(to, "last"))

	assert.Regexp(t, `^1 .* has no files below "run/"`, run(ctx, "down", "run", to))
	assert.Regexp(t, `^1 .* no such file`, run(ctx, "up", from+"2", "runs"))
	assert.Regexp(t, `^1 .* would lie inside`, run(ctx, "up", host, "runs"))
	assert.Regexp(t, `^2 .* is not a path in`, run(ctx, "list", "../x"))
	assert.Regexp(t, `(?s)^2 .*Run 'muster-sync up --help'`, run(ctx, "up", from))
}

func TestHelpIsWholeAndItsExamplesParse(t *testing.T) {
	helptest.Check(t, func() *cobra.Command { return new(program).rootCommand() }, slices.Clone)
}

func TestAFileWithoutStorageIsBadInput(t *testing.T) {
	var output strings.Builder
	assert.Equal(t, exitUsage, Main(t.Context(), nil, []string{"list", "--storage", os.DevNull}, &output, &output), output.String())
}
