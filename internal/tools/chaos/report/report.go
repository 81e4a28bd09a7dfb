// Package report draws a chaos run as one HTML page, which has no script and fetches nothing.
package report

import (
	_ "embed" // the page
	"fmt"
	"html/template"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/tools/chaos"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/util/lists"
)

//go:embed report.html
var pageText string

// Write writes the page. replay is the command line that reruns the schedule.
func Write(w io.Writer, result *chaos.Result, replay string) error {
	page, err := template.New("report").Funcs(template.FuncMap{
		"seconds": func(d time.Duration) string { return fmt.Sprintf("%.2f", d.Seconds()) },
		"join":    strings.Join,
		"bars":    barsOf,
	}).Parse(pageText)
	if err != nil {
		return err
	}
	return page.Execute(w, struct {
		*chaos.Result
		Replay   string
		Timeline *timeline
		Episodes []episode
	}{result, replay, draw(result), episodesOf(result)})
}

// episode is a row of the table of faults.
type episode struct {
	chaos.Episode
	Number                     int
	Lasted, Recovery, WriteGap time.Duration
}

func episodesOf(result *chaos.Result) []episode {
	var acknowledged []time.Duration
	for _, sample := range result.Samples {
		if sample.Write && sample.Outcome == check.Answered {
			acknowledged = append(acknowledged, sample.Returned)
		}
	}
	slices.Sort(acknowledged)
	var rows []episode
	for i, e := range result.Faults {
		row := episode{Episode: e, Number: i + 1, Lasted: e.Repaired - e.Began, Recovery: e.Recovered - e.Repaired}
		first, _ := slices.BinarySearch(acknowledged, e.Began)
		last, _ := slices.BinarySearch(acknowledged, e.Recovered)
		previous := e.Began
		for _, at := range slices.Concat(acknowledged[first:last], []time.Duration{e.Recovered}) {
			row.WriteGap, previous = max(row.WriteGap, at-previous), at
		}
		rows = append(rows, row)
	}
	return rows
}

// bar is a step of an offending history, placed in percent of the whole.
type bar struct {
	check.Step
	Left, Width float64
}

func barsOf(steps []check.Step) []bar {
	from, to := steps[0].Called, steps[0].Returned
	for _, step := range steps {
		from, to = min(from, step.Called), max(to, step.Returned)
	}
	percent := func(d time.Duration) float64 { return round(100 * float64(d) / float64(max(to-from, 1))) }
	return lists.Map(steps, func(step check.Step) bar {
		return bar{step, percent(step.Called - from), percent(step.Returned - step.Called)}
	})
}
