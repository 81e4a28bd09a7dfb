package clustertest

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

// These scripts print what a Tab at the end of their one argument offers.
const (
	tabInBash = `. /usr/share/bash-completion/bash_completion; source <(muster completion bash)
		COMP_LINE=$0 COMP_POINT=${#0}; read -ra COMP_WORDS <<<"$0"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
		__start_muster 2>/dev/null; echo "${COMPREPLY[@]}"`
	tabInFish = `muster completion fish | source; complete -C $argv[1] | cut -f1`
)

func TestShellsCompleteCommandsFlagsAndNames(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	needs.Program(t, "dh_bash-completion") // it comes with the package bash-completion
	shells := map[string]string{needs.Program(t, "bash"): tabInBash, needs.Program(t, "fish"): tabInFish}
	c, home := startCluster(t, 1), t.TempDir()
	for _, key := range []string{"greeting", "gr$(touch ran)", "gr\x1b[2J"} {
		start(t, c.muster("set", key, "hello", "--timeout=0")).succeed()
	}
	require.NoError(t, os.Symlink(binary(t), filepath.Join(home, "muster")))
	for shell, script := range shells {
		for line, want := range map[string]string{"muster sna": "snapshot", "muster serve --log-store b": "bolt", "muster get gr": "greeting"} {
			// On a busy machine, the wait for names may end before they come.
			eventually(t, shell+" completes "+line, func() bool {
				tab := exec.Command(shell, "-c", script, line)
				tab.Dir, tab.Env = home, c.muster().Env
				return strings.TrimSpace(run(t, withEnv(tab, "HOME="+home, "PATH="+home+":"+os.Getenv("PATH"))).stdout) == want
			})
		}
	}
	assert.NoFileExists(t, filepath.Join(home, "ran"))
}
