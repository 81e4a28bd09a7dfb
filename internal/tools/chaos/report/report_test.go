package report

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/tools/chaos"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/workload"
)

const markup = `</pre></title><script src="//x">alert(1)</script>`

// outage is ten seconds of writes, with none from the fourth to the sixth.
func outage() *chaos.Result {
	result := &chaos.Result{
		Config: chaos.Config{Binary: "<script>"},
		Length: 10 * time.Second,
		Faults: []chaos.Episode{{Victims: []string{markup}, Began: 4 * time.Second, Repaired: 5 * time.Second, Recovered: 7 * time.Second}},
		Events: []chaos.Event{{Text: markup, Leader: markup}},
		Findings: []check.Finding{{Verdict: check.Fail, Detail: markup, History: []check.Step{
			{Who: markup, What: markup, Request: markup,
				Span: check.Span{Called: time.Second, Returned: 2 * time.Second}},
			{Span: check.Span{Called: 2 * time.Second, Returned: 5 * time.Second}, Offending: true},
		}}},
	}
	for at := time.Duration(0); at < result.Length; at += 10 * time.Millisecond {
		if at <= 4*time.Second || at >= 6*time.Second {
			result.Samples = append(result.Samples, workload.Sample{Returned: at, Took: time.Millisecond, Write: true})
		}
	}
	return result
}

func render(t *testing.T, result *chaos.Result) string {
	t.Helper()
	var page strings.Builder
	require.NoError(t, Write(&page, result, markup))
	return page.String()
}

func TestTextStaysText(t *testing.T) {
	page := render(t, outage())
	assert.Contains(t, page, "&lt;script src=")
	// The last is what html/template puts for a value that it refuses.
	for _, unwanted := range []string{"<script", "<link", "<img", "url(", "NaN", "ZgotmplZ"} {
		assert.NotContains(t, page, unwanted)
	}
}

func TestEverythingIsOnOneTimeLine(t *testing.T) {
	drawn := draw(outage())
	assert.Equal(t, []float64{400, 100, 300}, []float64{drawn.Faults[0].X, drawn.Faults[0].Width, drawn.Faults[0].Recovery})
	assert.Equal(t, []float64{500}, drawn.Offences)
	assert.Contains(t, drawn.Median, "H410M600 96", "the outage is a gap in a line at 1 ms")
	assert.Equal(t, 2*time.Second, episodesOf(outage())[0].WriteGap)
	assert.Contains(t, render(t, outage()), "margin-left: 25%; width: 75%")
}

func TestARunThatNeverStartedHasAPage(t *testing.T) {
	page := render(t, &chaos.Result{Findings: []check.Finding{{Promise: chaos.Starts, Verdict: check.Fail}}})
	assert.Contains(t, page, "<title>muster chaos: fail</title>")
	assert.NotContains(t, page, "<svg")
}
