package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
	"slices"
	"strconv"
)

// figure is one line of the table.
type figure struct {
	label, unit string
	// goal bounds muster's value divided by the peer's, or with absolute, the value itself.
	goal     float64
	atLeast  bool
	absolute bool
}

func atLeast(label, unit string, ratio float64) figure {
	return figure{label: label, unit: unit, goal: ratio, atLeast: true}
}

func atMost(label, unit string, ratio float64) figure {
	return figure{label: label, unit: unit, goal: ratio}
}

func noMoreThan(label, unit string, value float64) figure {
	return figure{label: label, unit: unit, goal: value, absolute: true}
}

type row struct {
	figure
	peer         string
	ours, theirs []float64
}

func (r *row) add(peer bool, value float64) {
	if peer {
		r.theirs = append(r.theirs, value)
	} else {
		r.ours = append(r.ours, value)
	}
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// score is what the goal bounds. A ratio is the median of the pairs' own, since
// a machine's speed drifts less within a pair than between them.
func (r row) score() float64 {
	if r.absolute {
		return median(r.ours)
	}
	ratios := make([]float64, len(r.ours))
	for i := range ratios {
		ratios[i] = r.ours[i] / r.theirs[i]
	}
	return median(ratios)
}

func (r row) met() bool { return r.score() == r.goal || (r.score() > r.goal) == r.atLeast }

const tableHead = "| Work | muster | Peer | Ratio | Goal | Met |\n|---|---|---|---|---|---|\n"

func (r row) String() string {
	peer, ratio, goal := "", "", "≤ "+r.amount(r.goal)
	if len(r.theirs) > 0 {
		peer = r.peer + ": " + r.amount(median(r.theirs))
	}
	if !r.absolute {
		ratio, goal = fmt.Sprintf("%.2fx", r.score()),
			fmt.Sprintf("%s %gx", map[bool]string{true: "≥", false: "≤"}[r.atLeast], r.goal)
	}
	return fmt.Sprintf("| %s | %s | %s | %s | %s | %s |",
		r.label, r.amount(median(r.ours)), peer, ratio, goal, map[bool]string{true: "yes", false: "**no**"}[r.met()])
}

// amount has three significant digits, and no exponent.
func (r row) amount(value float64) string {
	rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.3g", value), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64) + r.unit
}

// drawChart shows how many times better than its peer muster is, on a log scale.
func drawChart(rows []row) []byte {
	const (
		width             = 860
		rowHeight         = 22
		top               = 44
		labelsEnd, parity = 400, 490
		pixelsPerDoubling = 45
	)
	rows = slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return r.absolute })
	height := top + rowHeight*len(rows) + 12
	var svg bytes.Buffer
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" `+
		`font-family="sans-serif" font-size="12">`+"\n", width, height)
	fmt.Fprintf(&svg, `<rect width="100%%" height="100%%" fill="#fff"/>`+"\n")
	fmt.Fprintf(&svg, `<text x="12" y="22" font-size="14">How many times better muster does than its peer `+
		`(log scale; a tick marks the goal)</text>`+"\n")
	for i, r := range rows {
		better := r.score()
		goal := r.goal
		y := top + rowHeight*i
		colour := "#2a7ab0"
		if !r.atLeast {
			better, goal = 1/better, 1/goal
		}
		if !r.met() {
			colour = "#c8553d"
		}
		x := func(ratio float64) float64 { return parity + pixelsPerDoubling*min(max(math.Log2(ratio), -1.8), 7) }
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`, labelsEnd, y+12,
			html.EscapeString(r.label))
		fmt.Fprintf(&svg, `<rect x="%.0f" y="%d" width="%.0f" height="16" fill="%s"/>`, min(x(better), parity), y,
			math.Abs(x(better)-parity), colour)
		fmt.Fprintf(&svg, `<rect x="%.0f" y="%d" width="2" height="20"/>`, x(goal)-1, y-2)
		fmt.Fprintf(&svg, `<text x="%.0f" y="%d">%.1fx</text>`+"\n", max(x(better), x(goal), parity)+6, y+12, better)
	}
	fmt.Fprintf(&svg, `<path d="M%d %dV%d" stroke="#888"/>`+"\n</svg>\n", parity, top-6, height-8)
	return svg.Bytes()
}
