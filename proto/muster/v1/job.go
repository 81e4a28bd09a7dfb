package musterv1

import "strings"

// Final reports whether a job in this state has ended.
func (s JobState) Final() bool { return s >= JobState_JOB_STATE_SUCCEEDED }

// Word is the state as people read it, such as "timed_out".
func (s JobState) Word() string { return word(s.String(), "JOB_STATE_") }

// Word is the state as people read it, such as "running".
func (s TaskState) Word() string { return word(s.String(), "TASK_STATE_") }

// Word is the tier as a job file spells it.
func (t Tier) Word() string { return word(t.String(), "TIER_") }

// Word is the priority as a job file spells it.
func (p Priority) Word() string { return word(p.String(), "PRIORITY_") }

func word(name, prefix string) string { return strings.ToLower(strings.TrimPrefix(name, prefix)) }

// GPUs is how many the whole job asks for.
func (r *JobResources) GPUs() int {
	return int(r.GetTotalGpus()) + int(r.GetInstanceCount())*int(r.GetGpusPerInstance())
}

// The options of an Eggroll job that say what its ranks run.
const (
	EggrollScriptOption = "eggroll.container.deepspeed.script.path"
	EggrollPythonOption = "eggroll.container.deepspeed.python.exec"
)

// RanksMove reports whether a restart may divide the job's ranks among its nodes differently. The job's files then
// follow each global rank, and not each node rank.
func (s *JobSpec) RanksMove() bool {
	return s.GetResources().GetTotalGpus() > 0 && s.GetDistribution().GetType() == Distribution_TYPE_EGGROLL
}

// Word is "up", "draining" or "lost".
func (n *Node) Word() string {
	switch {
	case n.GetLease() == 0:
		return "lost"
	case n.GetDraining():
		return "draining"
	}
	return "up"
}

// Unsaved reports whether a task's last copy to storage is known to be missing.
func (t *Task) Unsaved() bool {
	save := t.GetStatus().GetWork().GetSave()
	return save == TaskWork_SAVE_PENDING || save == TaskWork_SAVE_FAILED
}
