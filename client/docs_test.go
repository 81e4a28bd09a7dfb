package client_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/testkit/needs"
)

// manualBlocks returns the code of docs/api.md in one language, with endpoint for the default one.
func manualBlocks(t *testing.T, language, endpoint string) (blocks []string) {
	page, err := os.ReadFile("../docs/api.md")
	require.NoError(t, err)
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		blocks = append(blocks, strings.ReplaceAll(match[1], "127.0.0.1:2379", endpoint))
	}
	return blocks
}

// manualCommands returns the page's two blocks of commands.
func manualCommands(t *testing.T, endpoint string) (newModule, grpcurl string) {
	blocks := manualBlocks(t, "sh", endpoint)
	require.Len(t, blocks, 2, "each block of commands needs a test")
	return blocks[0], blocks[1]
}

func runScript(t *testing.T, dir, script string, env ...string) string {
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), env...)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

func TestTheManualsSnippetsComeFromTheExamples(t *testing.T) {
	examples, err := os.ReadFile("example_test.go")
	require.NoError(t, err)
	unindent := strings.NewReplacer("\t", "").Replace
	for _, snippet := range manualBlocks(t, "go", "")[1:] {
		assert.True(t, strings.Contains(unindent(string(examples)), unindent(snippet)), "no example has:\n%s", snippet)
	}
}

func TestTheManualsProgramRunsInAModuleOfItsOwn(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	endpoint := membertest.Start(t, 1).Endpoints()[0]
	clone, err := filepath.Abs("..")
	require.NoError(t, err)
	dir := filepath.Join(t.TempDir(), "hello")
	require.NoError(t, os.Mkdir(dir, 0o700))
	require.NoError(t, os.Symlink(clone, filepath.Join(dir, "../muster")))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(manualBlocks(t, "go", endpoint)[0]), 0o600))
	commands, _ := manualCommands(t, endpoint)

	// The modules come from the cache that building the clone has filled.
	// With -trimpath, what is compiled in this folder serves the next run too.
	assert.Contains(t, runScript(t, dir, commands, "GOPROXY=off", "GOSUMDB=off", "GOFLAGS=-trimpath"), "rank 0\n")
}

func TestTheManualsGrpcurlCommandsWork(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	needs.Program(t, "grpcurl")
	cluster := membertest.Start(t, 1)
	_, commands := manualCommands(t, cluster.Endpoints()[0])

	assert.Contains(t, runScript(t, t.TempDir(), commands), "rpc CompareAndSet")
	hits, err := cluster.Client().Get(t.Context(), "hits")
	require.NoError(t, err)
	assert.Equal(t, "5", string(hits.Value))
}
