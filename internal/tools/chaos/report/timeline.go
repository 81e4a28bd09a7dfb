package report

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/muster/muster/internal/tools/chaos"
	"github.com/muster/muster/internal/tools/chaos/check"
)

// The drawing's geometry, in its own units. report.html has the rows' positions.
const (
	plotWidth, plotHeight = 1000.0, 120.0
	maxBuckets            = 400
	minBucket             = 100 * time.Millisecond
	// Latency is drawn on a logarithmic scale, from 0.1 ms over five decades.
	leastLatency, latencyDecades = 100 * time.Microsecond, 5
	letterWidth                  = 9
)

// timeline is a run's faults, leaders, throughput and latency over one axis.
type timeline struct {
	Times, Rates, Latencies []tick
	Faults, Leaders         []band
	// These are SVG paths.
	Answered, Median, Tail string
	// Offences are the positions at which the offending calls returned.
	Offences []float64
}

type tick struct {
	At    float64
	Label string
}

// band is a span of time. For a fault, it is followed by the recovery.
type band struct {
	X, Width, Recovery float64
	Label, Title       string
	Shade              int
}

func draw(result *chaos.Result) *timeline {
	if result.Length == 0 {
		return nil
	}
	t := &timeline{}
	x := func(at time.Duration) float64 { return round(plotWidth * float64(at) / float64(result.Length)) }
	for at, step := 0.0, roundUp(max(result.Length.Seconds()/12, 0.1)); at <= result.Length.Seconds(); at += step {
		t.Times = append(t.Times, tick{x(time.Duration(at * float64(time.Second))), fmt.Sprint(round(at), " s")})
	}
	for i, e := range result.Faults {
		t.Faults = append(t.Faults, fit(band{
			X: x(e.Began), Width: x(e.Repaired - e.Began), Recovery: x(e.Recovered - e.Began),
			Label: fmt.Sprint(i + 1), Title: fmt.Sprintf("%s (%s)", e.Fault.Name, strings.Join(e.Victims, ", ")),
		}))
	}
	leaders := append(result.Leaders(), chaos.Event{At: result.Length})
	for i, e := range leaders[:len(leaders)-1] {
		t.Leaders = append(t.Leaders, fit(band{
			X: x(e.At), Width: x(max(leaders[i+1].At-e.At, 0)), Label: e.Leader, Title: e.Text, Shade: i % 2,
		}))
	}
	for _, finding := range result.Findings {
		if i := slices.IndexFunc(finding.History, func(s check.Step) bool { return s.Offending }); i >= 0 {
			t.Offences = append(t.Offences, x(min(finding.History[i].Returned, result.Length)))
		}
	}
	t.plot(result)
	return t
}

// fit drops a label that its band has no room for.
func fit(b band) band {
	if max(b.Width, b.Recovery) < letterWidth*float64(len(b.Label)) {
		b.Label = ""
	}
	return b
}

func (t *timeline) plot(result *chaos.Result) {
	buckets := int(max(min(result.Length/minBucket, maxBuckets), 1))
	perSecond := float64(buckets) / result.Length.Seconds()
	rates, times := make([]float64, buckets), make([][]time.Duration, buckets)
	for _, sample := range result.Samples {
		if i := int(sample.Returned.Seconds() * perSecond); i < buckets && sample.Outcome == check.Answered {
			if rates[i] += perSecond; !sample.Parked {
				times[i] = append(times[i], sample.Took)
			}
		}
	}

	step := roundUp(max(slices.Max(rates), 4) / 4)
	top := step * math.Ceil(max(slices.Max(rates), 1)/step)
	for rate := 0.0; rate <= top; rate += step {
		t.Rates = append(t.Rates, tick{height(rate / top), humanize.Commaf(rate)})
	}
	for decade, latency := 0, leastLatency; decade <= latencyDecades; decade, latency = decade+1, latency*10 {
		t.Latencies = append(t.Latencies, tick{height(float64(decade) / latencyDecades), latency.String()})
	}

	var answered, median, tail strings.Builder
	fmt.Fprintf(&answered, "M0 %v", plotHeight)
	pen := "M"
	for i, took := range times {
		left, right := round(plotWidth*float64(i)/float64(buckets)), round(plotWidth*float64(i+1)/float64(buckets))
		fmt.Fprintf(&answered, "V%vH%v", height(rates[i]/top), right)
		if len(took) == 0 {
			pen = "M" // An outage is a gap in the line.
			continue
		}
		slices.Sort(took)
		fmt.Fprintf(&median, "%s%v %vH%v", pen, left, latencyHeight(took[len(took)/2]), right)
		fmt.Fprintf(&tail, "%s%v %vH%v", pen, left, latencyHeight(took[len(took)*99/100]), right)
		pen = "L"
	}
	t.Answered, t.Median, t.Tail = fmt.Sprintf("%sV%vZ", &answered, plotHeight), median.String(), tail.String()
}

// height returns the y coordinate for a fraction of a plot's range.
func height(share float64) float64 { return round(plotHeight * (1 - min(max(share, 0), 1))) }

func latencyHeight(d time.Duration) float64 {
	return height(math.Log10(float64(d)/float64(leastLatency)) / latencyDecades)
}

// roundUp returns the smallest number of the series ..., 0.5, 1, 2, 5, 10, ... that is at least n.
func roundUp(n float64) float64 {
	unit := math.Pow(10, math.Floor(math.Log10(n)))
	for _, factor := range []float64{1, 2, 5} {
		if unit*factor >= n {
			return unit * factor
		}
	}
	return unit * 10
}

func round(n float64) float64 { return math.Round(n*10) / 10 }
