package check

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCheckpointsKept(t *testing.T) {
	judge := func(starts, laterSave string) error {
		sightings, err := ParseStarts("a 1 [none]\n" + starts)
		require.NoError(t, err)
		_, err = CheckpointsKept(append(sightings, Checkpoint{"a", 1, true, "5-5"}, Checkpoint{"a", 2, true, laterSave}))
		return err
	}
	const good = "a 2 [6-6]\na 3 [9-9]\n"
	assert.NoError(t, judge(good, "9-9"))
	assert.ErrorIs(t, judge("a 2 [6-6]\n", "9-9"), ErrInconclusive)
	assert.ErrorContains(t, judge(good, "4-4"), `and then "4-4"`)
	assert.ErrorContains(t, judge(good, "9-"), `and then "9-"`)
	for _, found := range []string{"none", "", "8-8", "10-"} {
		assert.ErrorContains(t, judge("a 2 [6-6]\na 3 ["+found+"]\n", "9-9"), "although attempt 2 had saved step 9")
	}
}
