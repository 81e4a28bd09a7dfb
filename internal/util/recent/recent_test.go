package recent

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestMedianIgnoresOneStallAndFollowsALastingChange(t *testing.T) {
	var m Median
	require.Zero(t, m.Get())
	for _, step := range []struct{ add, want time.Duration }{{2, 2}, {900, 2}, {2, 2}, {2, 2}, {2, 2}, {2, 2}, {2, 2}, {40, 2}, {40, 2}, {40, 40}} {
		m.Add(step.add)
		require.Equal(t, step.want, m.Get())
	}
}
