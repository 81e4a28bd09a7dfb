package tools

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestReplayLineIsSafeToPaste(t *testing.T) {
	cmd := NewChaosCommand()
	require.NoError(t, cmd.ParseFlags([]string{"--seed", "7", "--report", "a b.html"}))
	assert.Equal(t, `muster chaos '--report=a b.html' --seed=7 -- sh -c 'echo '\''$HOME'\''' ''`,
		replayLine(cmd, []string{"sh", "-c", "echo '$HOME'", ""}))
}
