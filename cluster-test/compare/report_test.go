package main

import (
	"encoding/xml"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRowsJudgeTheMedianOfThePairsRatios(t *testing.T) {
	rate := row{atLeast("put <1>", "/s", 1.8), "etcd", []float64{20000, 9000, 12345}, []float64{10000, 6000, 6500}}
	gap := row{atMost("gap", " ms", 0.1), "etcd", []float64{200}, []float64{1000}}
	lost := row{figure: noMoreThan("lost", "", 0), ours: []float64{0}}
	require.Equal(t, "| put <1> | 12300/s | etcd: 6500/s | 1.90x | ≥ 1.8x | yes |", rate.String())
	require.Equal(t, "| gap | 200 ms | etcd: 1000 ms | 0.20x | ≤ 0.1x | **no** |", gap.String())
	require.Equal(t, "| lost | 0 |  |  | ≤ 0 | yes |", lost.String())

	var chart struct {
		Texts []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(drawChart([]row{rate, gap, lost}), &chart))
	require.Equal(t, []string{"put <1>", "1.9x", "gap", "5.0x"}, chart.Texts[1:])
}
