package check

import (
	"fmt"
	"strconv"
	"strings"
)

const minResumes = 2

// Checkpoint is an observation of a job's checkpoint: either in storage, after it was reported as saved, or by an
// attempt as it started.
type Checkpoint struct {
	Job     string
	Attempt uint32
	Saved   bool
	// Content is "STEP-STEP" if the file is whole, and "none" if there was no file.
	Content string
}

// step is zero for anything but a whole checkpoint.
func (c Checkpoint) step() int {
	first, second, _ := strings.Cut(c.Content, "-")
	if step, err := strconv.Atoi(first); err == nil && first == second {
		return step
	}
	return 0
}

func (c Checkpoint) Whole() bool { return c.step() > 0 }

// ParseStarts reads lines of the form "JOB ATTEMPT [CONTENT]", brackets included.
func ParseStarts(text string) (found []Checkpoint, _ error) {
	for line := range strings.Lines(text) {
		var c Checkpoint
		if _, err := fmt.Sscan(line, &c.Job, &c.Attempt, &c.Content); err != nil {
			return nil, fmt.Errorf("the ledger has the line %q: %w", line, err)
		}
		c.Content = strings.Trim(c.Content, "[]")
		found = append(found, c)
	}
	return found, nil
}

// CheckpointsKept requires that once a complete checkpoint is saved, storage never goes back to an earlier step, and no
// later attempt starts from one. Each job's saved observations must be in time order. It returns how many attempts
// resumed from a checkpoint.
func CheckpointsKept(sightings []Checkpoint) (resumes int, _ error) {
	latest := map[string]Checkpoint{}
	for _, c := range sightings {
		if !c.Saved {
			continue
		}
		if before := latest[c.Job]; c.step() < before.step() {
			return 0, violation(nil, "storage had step %d of %s in attempt %d, and then %q in attempt %d",
				before.step(), c.Job, before.Attempt, c.Content, c.Attempt)
		}
		latest[c.Job] = c
	}
	for _, start := range sightings {
		if start.Saved {
			continue
		}
		var best Checkpoint
		for _, c := range sightings {
			if c.Saved && c.Job == start.Job && c.Attempt < start.Attempt && c.step() > best.step() {
				best = c
			}
		}
		if start.step() < best.step() {
			return 0, violation(nil, "attempt %d of %s started from %q, although attempt %d had saved step %d",
				start.Attempt, start.Job, start.Content, best.Attempt, best.step())
		}
		if best.step() > 0 {
			resumes++
		}
	}
	if resumes < minResumes {
		return resumes, tooFew("attempts resumed from a saved checkpoint", resumes, minResumes)
	}
	return resumes, nil
}
