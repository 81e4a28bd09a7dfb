package jobs

import (
	"errors"
	"fmt"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Records yields a frozen view as snapshot records.
func (v *View) Records(yield func(*logpb.Record) bool) {
	more := true
	emit := func(record *logpb.JobRecord) bool {
		more = more && yield(&logpb.Record{Record: &logpb.Record_Job{Job: record}})
		return more
	}
	if v.lastSerial > 0 {
		emit(&logpb.JobRecord{Record: &logpb.JobRecord_LastSerial{LastSerial: v.lastSerial}})
	}
	v.caps.Scan(func(name string, _ int) bool {
		return emit(&logpb.JobRecord{Record: &logpb.JobRecord_Team{Team: &pb.Team{
			Name: name, GpuCap: v.describeTeam(name).GpuCap,
		}}})
	})
	v.nodes.Scan(func(_ string, n *node) bool {
		return emit(&logpb.JobRecord{Record: &logpb.JobRecord_Node{Node: n.Node}})
	})
	v.jobs.Scan(func(_ uint64, j *job) bool {
		return emit(&logpb.JobRecord{Record: &logpb.JobRecord_Job{
			Job: &logpb.JobRecord_Stored{Job: j.Job, Secrets: j.secrets},
		}})
	})
}

func (t *Table) Load(record *logpb.JobRecord) error {
	switch r := record.GetRecord().(type) {
	case *logpb.JobRecord_LastSerial:
		t.lastSerial = r.LastSerial
	case *logpb.JobRecord_Team:
		t.caps.Set(r.Team.GetName(), int(r.Team.GetGpuCap()))
	case *logpb.JobRecord_Node:
		n := &node{Node: r.Node, labels: labelsOf(r.Node.GetSpec().GetLabels())}
		if t.nodes.Set(n.name(), n); !n.lost() {
			t.holders[n.Lease] = n.name()
		}
	case *logpb.JobRecord_Job:
		return t.loadJob(r.Job)
	default:
		return errors.New("a job record of an unknown kind")
	}
	return nil
}

func (t *Table) loadJob(stored *logpb.JobRecord_Stored) error {
	if stored.GetJob().GetSpec() == nil || stored.GetJob().GetStatus() == nil {
		return errors.New("a job has no spec or no status")
	}
	j := newJob(stored.GetJob(), stored.GetSecrets())
	for rank, task := range j.Tasks {
		if task.GetStatus().GetState() >= taskExited {
			continue
		}
		if _, err := t.findNode(task.GetNode()); err != nil {
			return fmt.Errorf("job %s: %w", j.id(), err)
		}
		t.allocate(j, rank)
	}
	t.jobs.Set(j.Serial, j)
	t.serials.Set(j.id(), j.Serial)
	t.index(j)
	return nil
}
