package jobs

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
)

func TestLogPrinter(t *testing.T) {
	of := func(rank int, text string) client.LogPiece {
		return client.LogPiece{Node: "n1", Rank: rank, Data: []byte(text)}
	}
	const hostile = "\x1b[1;31mred\x1b[0m \x1b]0;title\a\x1b[2J\x9b\b\u202e é\t"
	for _, c := range []struct {
		printer logPrinter
		pieces  []client.LogPiece
		want    string
	}{
		{logPrinter{}, []client.LogPiece{of(0, hostile), of(0, "\r\nno end")}, hostile + "\r\nno end"},
		{
			logPrinter{terminal: true}, []client.LogPiece{of(0, hostile)},
			`red \x1b]0;title\a\x1b[2J\x9b\b\u202e é` + "\t\n",
		},
		{
			logPrinter{labels: true},
			[]client.LogPiece{
				of(0, "a\n\nhalf"), of(0, " more"), of(1, "b\r"), of(1, "\n"), of(-1, "c\n"), of(0, "1%\r2%\r"),
			},
			"[rank0]: a\n[rank0]: \n[rank0]: half more\n[rank1]: b\r\n[n1]: c\n[rank0]: 1%\r[rank0]: 2%\r\n",
		},
	} {
		var out strings.Builder
		c.printer.to = &out
		for _, piece := range c.pieces {
			require.NoError(t, c.printer.print(piece))
		}
		c.printer.finish()
		assert.Equal(t, c.want, out.String())
	}
}
