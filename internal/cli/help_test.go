package cli

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/testkit/helptest"
)

func TestHelpIsWholeAndItsExamplesParse(t *testing.T) {
	t.Parallel()
	helptest.Check(t, newRootCommand, rewriteArguments)
}

func TestHelpPutsACommandsOwnFlagsFirstAndShowsNoneThatItIgnores(t *testing.T) {
	t.Parallel()
	help := func(args ...string) string {
		run := invoke(t, "", append(args, "--help")...)
		require.Equal(t, clikit.ExitDone, run.wait())
		return run.stdout.String()
	}
	assert.Regexp(t, `(?s)Run a cluster:\n  dev .*Train:\n  run .*This program:\n  version .*completion`, help())
	assert.NotContains(t, help(), "sidecar")
	assert.Regexp(t, `(?s)Examples:.*\nFlags:\n.*--prefix.*--wait .*\nFlags for reaching the cluster:\n.*--endpoints`,
		help("get"))
	assert.NotRegexp(t, "--prefix|--json", help("user", "grant"))
}

func TestMistakesSayWhatToDoNext(t *testing.T) {
	t.Parallel()
	for line, advice := range map[string]string{
		"put k v":                  "Did you mean this?\n\tset",
		"help job lst":             `there is no command "job lst"`,
		"--json status":            "flags go after the command",
		"set k v --ttl 5":          `--ttl "5" is not a duration, such as`,
		"agent --gpus all":         `--gpus "all" is not a whole number`,
		"dev --port 70000":         "out of range",
		"dev --no-agent --gpus 1":  "but not both",
		"nonsense":                 "Run 'muster --help'",
		"member":                   "say what to do: list, add,",
		"job lst --json":           `unknown command "lst"; choose from submit, list,`,
		"get k --raw --json":       "give --raw or --json, but not both",
		"user add ana --prefix a":  "unknown flag: --prefix",
		"completion csh":           "choose bash, zsh or fish",
		"agent --advertise-addr x": "not the IP address of a host",
	} {
		invoke(t, "", strings.Fields(line)...).fails(t, clikit.ExitBadInput, advice)
	}
}

func TestAMisspeltSwitchInTheEnvironmentIsRefused(t *testing.T) {
	t.Setenv(clikit.FixedEndpointsVariable, "yes")
	invoke(t, "", "status", "--endpoints=127.0.0.1:1").fails(t, clikit.ExitBadInput, `MUSTER_FIXED_ENDPOINTS is "yes"`)
}
