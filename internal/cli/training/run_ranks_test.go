package training

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNprocPerNodeTakesTorchrunsWords(t *testing.T) {
	count := func(text string) int {
		var c rankCount
		require.NoError(t, c.Set(text))
		return int(c)
	}
	t.Setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
	assert.Equal(t, []int{7, 3, 3, runtime.NumCPU()}, []int{count("7"), count("gpu"), count("auto"), count("cpu")})
	t.Setenv("CUDA_VISIBLE_DEVICES", "")
	assert.Equal(t, runtime.NumCPU(), count("auto"))
	assert.ErrorContains(t, new(rankCount).Set("gpu"), "shows a GPU")
	assert.ErrorContains(t, new(rankCount).Set("many"), "give a number")
}
