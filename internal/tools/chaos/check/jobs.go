package check

import (
	"fmt"
	"slices"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

const minJobs = 3

// Job is one submission, whose command always succeeds unless it is stopped.
type Job struct {
	// ID is empty if the submission was never acknowledged.
	ID string
	// Ended is the job's final record. If the wait for it failed, Err says why.
	Ended *pb.Job
	Err   error
}

// Sighting is one line of the ledger, a file that all tasks append to while they run. The order of its lines gives the
// order of events independently of the cluster.
type Sighting struct {
	// Event is "began", "runs" or "done".
	Event, Job    string
	Attempt, Rank uint32
	Node          string
	GPUs          []string
}

// ParseLedger reads lines of the form "EVENT JOB ATTEMPT RANK NODE GPU,GPU".
func ParseLedger(text string) (ledger []Sighting, _ error) {
	for line := range strings.Lines(text) {
		var s Sighting
		var gpus string
		if _, err := fmt.Sscan(line, &s.Event, &s.Job, &s.Attempt, &s.Rank, &s.Node, &gpus); err != nil {
			return nil, fmt.Errorf("the ledger has the line %q: %w", line, err)
		}
		s.GPUs = strings.Split(gpus, ",")
		ledger = append(ledger, s)
	}
	return ledger, nil
}

type taskID struct {
	job           string
	attempt, rank uint32
}

func (s Sighting) task() taskID { return taskID{s.Job, s.Attempt, s.Rank} }

func (t taskID) String() string {
	return fmt.Sprintf("rank %d of attempt %d of %s", t.rank, t.attempt, t.job)
}

// JobsRunOnce requires that every acknowledged job succeeded and ran to completion on every node; that nothing else
// ran; that no task began twice; and that a job restarted only for a recorded reason, after its previous attempt ended.
func JobsRunOnce(jobs []Job, ledger []Sighting) error {
	byID, unacknowledged := map[string]*pb.Job{}, 0
	for _, job := range jobs {
		status := job.Ended.GetStatus()
		switch {
		case job.ID == "":
			unacknowledged++
			continue
		case job.Err != nil:
			return violation(nil, "%s was lost: %v", job.ID, job.Err)
		case status.GetState() != pb.JobState_JOB_STATE_SUCCEEDED:
			return violation(nil, "%s ended as %s: %s", job.ID, status.GetState().Word(), status.GetReason())
		case byID[job.ID] != nil:
			return violation(nil, "two submissions were both told %s", job.ID)
		case status.GetAttempt() != 1+status.GetRestarts()+status.GetEvictions():
			return violation(nil, "%s had %d attempts, for %d restarts and %d evictions",
				job.ID, status.GetAttempt(), status.GetRestarts(), status.GetEvictions())
		}
		byID[job.ID] = job.Ended
	}
	began, done := map[taskID]bool{}, map[taskID]bool{}
	latest := map[string]uint32{}
	unknownJobs := map[string]bool{}
	for _, s := range ledger {
		job := byID[s.Job]
		if job == nil {
			if unknownJobs[s.Job] = true; len(unknownJobs) > unacknowledged {
				return violation(nil, "%s ran, and nobody was told of its submission", s.Job)
			}
			continue
		}
		switch {
		case s.Event == "began" && began[s.task()]:
			return violation(nil, "%s began twice", s.task())
		case s.Attempt > job.GetStatus().GetAttempt() || s.Rank >= job.GetSpec().GetResources().GetInstanceCount():
			return violation(nil, "%s ran, and the cluster has no record of it", s.task())
		case s.Attempt < latest[s.Job] && !lostANode(job, s.Attempt):
			return violation(nil, "%s ran on after attempt %d had begun", s.task(), latest[s.Job])
		}
		began[s.task()] = true
		done[s.task()] = s.Event == "done"
		latest[s.Job] = max(latest[s.Job], s.Attempt)
	}
	for _, job := range jobs {
		for rank := range job.Ended.GetSpec().GetResources().GetInstanceCount() {
			if last := (taskID{job.ID, job.Ended.GetStatus().GetAttempt(), rank}); !done[last] {
				return violation(nil, "%s succeeded, but %s never finished", job.ID, last)
			}
		}
	}
	if len(byID) < minJobs {
		return tooFew("jobs ended", len(byID), minJobs)
	}
	return nil
}

// lostANode reports whether an attempt lost a node. That node's agent keeps running until it learns that its lease
// ended.
func lostANode(job *pb.Job, attempt uint32) bool {
	return slices.ContainsFunc(job.GetHistory(), func(a *pb.JobAttempt) bool {
		return a.GetNumber() == attempt && strings.HasSuffix(a.GetReason(), "was lost")
	})
}

// GPUsExclusive requires that once another task has been seen on a GPU, the earlier task is never seen on it again.
func GPUsExclusive(ledger []Sighting) error {
	type gpu struct{ node, index string }
	type use struct {
		gpu
		taskID
	}
	holders, used, handovers := map[gpu]taskID{}, map[use]bool{}, 0
	for _, s := range ledger {
		for _, index := range s.GPUs {
			g := gpu{s.Node, index}
			if holder, held := holders[g]; held && holder != s.task() {
				if used[use{g, s.task()}] {
					return violation(nil, "%s and %s both ran on GPU %s of %s", holder, s.task(), index, s.Node)
				}
				handovers++
			}
			holders[g] = s.task()
			used[use{g, s.task()}] = true
		}
	}
	if handovers < minJobs {
		return tooFew("GPUs changed hands", handovers, minJobs)
	}
	return nil
}
