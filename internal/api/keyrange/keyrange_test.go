package keyrange

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAPrefixIsAPath(t *testing.T) {
	all := ScopeOf([]byte("trial1")).All()
	require.True(t, all.IsPrefix())
	for key, inside := range map[string]bool{
		"trial1/": true, "trial1/\xff\xff": true, "trial1": false, "trial10": false, "trial10/a": false,
	} {
		require.Equal(t, inside, all.Contains(key), key)
		require.True(t, ScopeOf(nil).All().Contains(key))
	}
}

func TestEnd(t *testing.T) {
	for start, end := range map[string]string{"a": "b", "a\xff": "b", "\xff": ToEnd, "": ToEnd} {
		require.Equal(t, end, string(End([]byte(start))))
	}
}

func TestSegmentsAreDistinctAndHaveNoSlash(t *testing.T) {
	seen := map[string]bool{}
	for _, name := range []string{"", "%", "a", "a/b", "a%2Fb", "/", "\xff"} {
		segment := Segment(name)
		require.Regexp(t, `^[^/]+$`, segment)
		require.False(t, seen[segment], name)
		seen[segment] = true
	}
}
