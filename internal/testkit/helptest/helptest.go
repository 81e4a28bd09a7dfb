// Package helptest checks that a program's --help is whole, and that its examples would be accepted.
package helptest

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

// Check walks a tree of commands. rewrite is what the program does to its arguments before it parses them.
func Check(t *testing.T, newRoot func() *cobra.Command, rewrite func([]string) []string) {
	bash := needs.Program(t, "bash")
	var walk func(*cobra.Command)
	walk = func(cmd *cobra.Command) {
		if cmd.Hidden {
			return
		}
		t.Run(cmd.CommandPath(), func(t *testing.T) {
			checkWording(t, cmd)
			shown := false
			for _, args := range callsIn(t, bash, cmd.Root().Name(), cmd.Example) {
				called, rest, err := newRoot().Find(rewrite(args))
				require.NoError(t, err, "%q", args)
				require.NoError(t, called.ParseFlags(rest), "%q", args)
				require.NoError(t, called.ValidateArgs(called.Flags().Args()), "%q", args)
				shown = shown || strings.HasPrefix(called.CommandPath()+" ", cmd.CommandPath()+" ")
			}
			assert.True(t, shown, "no example runs this command")
		})
		for _, sub := range cmd.Commands() {
			walk(sub)
		}
	}
	walk(newRoot())
}

func checkWording(t *testing.T, cmd *cobra.Command) {
	assert.Regexp(t, `^[A-Z].*[^.]$`, cmd.Short)
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if value, usage := pflag.UnquoteUsage(flag); !flag.Hidden {
			assert.Regexp(t, `^[^A-Z].*[^.]$|^[A-Z]{2}`, usage, "--%s", flag.Name)
			assert.NotContains(t, value, "string", "the help of --%s does not say what its value is", flag.Name)
		}
	})
}

// callsIn has bash run an example, with a stand-in for the program and none of
// the others, and returns the arguments of each call.
func callsIn(t *testing.T, bash, program, example string) (calls [][]string) {
	dir := t.TempDir()
	standIns := program + `() { printf '%s\0' "$@" $'\n' >>calls; echo 1; }; ` +
		`command_not_found_handle() { :; }; : >calls` + "\n"
	shell := exec.Command(bash, "--norc", "-c", standIns+example+"\ntrue")
	shell.Dir, shell.Env = dir, []string{"PATH=" + dir, "HOME=" + dir, "USER=ana"}
	output, err := shell.CombinedOutput()
	require.NoError(t, err, "%s", output)
	recorded, err := os.ReadFile(filepath.Join(dir, "calls"))
	require.NoError(t, err)
	for call := range strings.SplitSeq(string(recorded), "\x00\n\x00") {
		if call == "" {
			continue
		}
		args := strings.Split(call, "\x00")
		calls = append(calls, args)
		if i := slices.Index(args, program); i > 0 && args[i-1] == "--" {
			calls = append(calls, args[i+1:])
		}
	}
	return calls
}
