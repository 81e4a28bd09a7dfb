package web

import (
	"math/rand/v2"
	"net/url"
	"slices"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/launch/runview"
)

func randomText(random *rand.Rand, pieces ...string) string {
	var text strings.Builder
	for range random.IntN(5) {
		text.WriteString(pieces[random.IntN(len(pieces))])
	}
	return text.String()
}

func TestAnyBytesAreEscapedVisiblyAndComeBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 5000 {
		raw := randomText(random, `\`, `"`, "'", "x", "n", "\n", "\x00", "\xff", "\xc3", "é", "\u202e", "\ufffd", " ")
		text := escape(raw)
		require.True(t, utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) }), "%q", text)
		back, err := unescape(url.Values{"key": {text}}, "key")
		require.NoError(t, err, "%q", text)
		require.Equal(t, raw, back)
	}
}

func TestMergedRangesHoldTheSameKeysOnce(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	key := func() string { return "a" + randomText(random, "a", "b", "\x00") }
	for range 2000 {
		var ranges []keyrange.Range
		for range random.IntN(5) {
			ranges = append(ranges, keyrange.Scope("").Range([]byte(key()), []byte([]string{"", keyrange.ToEnd, key(), key()}[random.IntN(4)])))
		}
		c, want := caller{readable: merge(slices.Clone(ranges))}, keyrange.Scope(key()).All()
		for range 20 {
			probe, holding := key(), 0
			for _, part := range c.within(want) {
				if part.Contains(probe) {
					holding++
				}
			}
			readable := want.Contains(probe) && slices.ContainsFunc(ranges, func(r keyrange.Range) bool { return r.Contains(probe) })
			require.Equal(t, map[bool]int{true: 1}[readable], holding, "%q in %#v", probe, ranges)
		}
	}
}

func TestAServiceLinksOnlyToAHostAndPort(t *testing.T) {
	for address, want := range map[string]string{
		"gpu1:6006": "http://gpu1:6006/", "[::1]:80": "http://[::1]:80/",
		"javascript:alert(1)": "", "a@b:80": "", "a:80/x": "", "a b:80": "", "gpu1": "", "": "",
	} {
		assert.Equal(t, want, serviceURL(address), address)
	}
}

func TestAFormingRunHasASeatForEachMissingNode(t *testing.T) {
	seats, bench := layOutGrid(runview.Detail{Run: runview.Run{State: "forming", MinNodes: 5}, Nodes: []runview.Node{
		{Host: "a", Role: "waiting", Ranks: 8, ClaimedRank: new(uint32(1))},
		{Host: "b", Role: "sitting_out", Ranks: 8, ClaimedRank: new(uint32(2))},
		{Host: "c", Role: "away", Ranks: 8, ClaimedRank: new(uint32(3))},
	}})
	unseen := seat{State: "awaited", Ranks: 8}
	assert.Equal(t, []seat{unseen, {Host: "a", State: "joined", Ranks: 8}, unseen, {Host: "c", State: "awaited", Ranks: 8}, unseen}, seats)
	assert.Len(t, bench, 1)
}
