package chaos

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/fault"
	"github.com/muster/muster/internal/tools/chaos/workload"
	"github.com/muster/muster/internal/tools/testbed"
)

// Result is what happened in a run. Its times are since the workloads began.
type Result struct {
	Config Config
	Began  time.Time
	// Length is how long the workloads ran.
	Length   time.Duration
	Findings []check.Finding
	Faults   []Episode
	Events   []Event
	Samples  []workload.Sample
	// Snapshots and Installs count what muster's members logged.
	Snapshots, Installs int
}

// Episode is one fault as it happened.
type Episode struct {
	Fault   fault.Fault
	Victims []string
	// Recovered is when every member and client was being served again.
	Began, Repaired, Recovered time.Duration
}

// Event is one line of a run's log.
type Event struct {
	At   time.Duration
	Text string
	// Leader is set if the event is that this member was found to lead.
	Leader string
}

func (e Event) String() string { return fmt.Sprintf("%6.1fs  %s", e.At.Seconds(), e.Text) }

// Verdict is the worst of the findings.
func (r *Result) Verdict() check.Verdict { return check.Worst(r.Findings) }

// Calls counts the calls that were answered, and the writes that may or may not have been applied.
func (r *Result) Calls() (answered, unknown int) {
	for _, sample := range r.Samples {
		switch sample.Outcome {
		case check.Answered:
			answered++
		case check.Unknown:
			unknown++
		}
	}
	return answered, unknown
}

// Leaders returns the events in which a new term's leader was found.
func (r *Result) Leaders() []Event {
	return slices.DeleteFunc(slices.Clone(r.Events), func(e Event) bool { return e.Leader == "" })
}

// Subject says what was tested.
func (r *Result) Subject() string {
	c := r.Config
	subject := fmt.Sprintf("%d members of %s", c.Members, filepath.Base(c.Binary))
	if c.LogStore != "" {
		subject += " on " + c.LogStore
	}
	return fmt.Sprintf("%s, seed %d", subject, c.Seed)
}

// Summary is the run's size in one line.
func (r *Result) Summary() string {
	answered, unknown := r.Calls()
	return fmt.Sprintf("%s: %s calls answered and %s of unknown outcome, %s and %s of leader in %v", r.Subject(),
		humanize.Comma(int64(answered)), humanize.Comma(int64(unknown)), english.Plural(len(r.Faults), "fault", ""),
		english.Plural(max(len(r.Leaders())-1, 0), "change", ""), r.Length.Round(time.Second))
}

func (r *Result) countSnapshots(cluster *testbed.Cluster) {
	for _, m := range cluster.Members {
		log := m.Log()
		r.Snapshots += strings.Count(log, "snapshot saved")
		lives := strings.Split(log, "member started")
		for _, life := range lives[:len(lives)-1] {
			// The last load before a start is the new process reading its own disk.
			r.Installs += max(strings.Count(life, "snapshot loaded")-1, 0)
		}
		r.Installs += strings.Count(lives[len(lives)-1], "snapshot loaded")
	}
}
