package schedule

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/tools/chaos/fault"
)

func describe(s Schedule) (lines []string) {
	for _, step := range s {
		lines = append(lines, fmt.Sprint(step.After, " ", step.Fault.Name, " ", step.For))
	}
	return lines
}

func TestASeedReplaysItsSchedule(t *testing.T) {
	first := describe(Draw(7, time.Minute, fault.All()))
	assert.Equal(t, first, describe(Draw(7, time.Minute, fault.All())))
	assert.NotEqual(t, first, describe(Draw(8, time.Minute, fault.All())))
}

func TestADrawnScheduleHasItsLengthAndEveryFault(t *testing.T) {
	for _, length := range []time.Duration{1, time.Second, 30 * time.Second} {
		assert.Equal(t, length, Draw(1, length, fault.All()).Length())
	}
	names := map[string]bool{}
	for _, step := range Draw(1, 10*time.Minute, fault.All())[:len(fault.All())] {
		names[step.Fault.Name] = true
	}
	assert.Len(t, names, len(fault.All()))
}

func TestParse(t *testing.T) {
	const clean = "# a comment\n- kill-leader\n- fault: pause-all\n  after: 500ms\n  for: 1m\n- &cut {fault: bridge, for: 0}\n- *cut\n"
	for _, text := range []string{clean, "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), "---\n" + clean + "---\n"} {
		steps, err := Parse([]byte(text), false)
		require.NoError(t, err)
		assert.Equal(t, []string{"1s kill-leader 2s", "500ms pause-all 1m0s", "1s bridge 0s", "1s bridge 0s"}, describe(steps))
	}
}

func TestParseErrorsNameTheLine(t *testing.T) {
	for text, says := range map[string]string{
		"":                                     "there are no steps",
		"\nfaults: [kill-leader]":              "line 2: expected a list",
		"- kill-leader\n- kill-everyone":       `line 2: there is no fault "kill-everyone"`,
		"- fault: bridge\n  for: 2":            `line 2: for is "2", but must be a time with its unit`,
		"- fault: bridge\n  after: -1s":        `line 2: after is "-1s"`,
		"- fault: bridge\n  for: 1h":           "at most 5m",
		"- fault: bridge\n  at: 1s":            `line 2: a step has no "at"`,
		"- fault: bridge\n  fault: delay":      `line 2: "fault" is given twice`,
		"- bridge\n- for: 1s":                  "line 2: the step names no fault",
		"- bridge\n- [delay]":                  "line 2: expected one step",
		"- bridge\n- fault: delay\n\tfor: 1s":  "line ",
		"- bridge\n\n- fault: power-cut-all\n": "line 3: power-cut-all acts inside muster",
	} {
		_, err := Parse([]byte(text), true)
		assert.ErrorContains(t, err, says, "%q", text)
	}
}
