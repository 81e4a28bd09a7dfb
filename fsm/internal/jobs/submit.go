package jobs

import (
	"cmp"
	"fmt"

	"google.golang.org/protobuf/proto"

	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	DefaultTeam        = "default"
	defaultGraceMillis = 30_000
)

func (t *Table) submit(user string, asked *pb.JobSpec) (*pb.JobResult, *pb.Error) {
	if taken, _ := t.findJob(asked.GetId()); taken != nil {
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT, "job %s already exists (%s); choose another name, or give none",
			taken.id(), taken.state().Word())
	}
	spec := proto.CloneOf(asked)
	serial := t.lastSerial + 1
	for spec.Id == "" {
		id := fmt.Sprint("job-", serial)
		if _, taken := t.serials.Get(id); taken {
			serial++
		} else {
			spec.Id = id
		}
	}
	spec.Team = cmp.Or(spec.Team, DefaultTeam)
	spec.Secrets = nil
	if spec.StopGraceMs == nil {
		spec.StopGraceMs = proto.Int64(defaultGraceMillis)
	}
	status := &pb.JobStatus{State: queued, SubmittedUnixMs: t.host.UnixMillis()}
	if spec.QueueTimeoutMs > 0 {
		status.DeadlineMs = t.host.Now() + spec.QueueTimeoutMs
	}
	j := newJob(&pb.Job{Spec: spec, Serial: serial, Owner: user, Status: status}, asked.GetSecrets())

	if why := t.neverFits(j); why != "" {
		return nil, pb.Errorf(pb.Code_CODE_INVALID, "the job can never start: %s", why)
	}
	if live := t.jobs.Len() - t.ended.Len(); live >= maxLiveJobs || t.liveBytes+j.specBytes > maxLiveBytes {
		return nil, pb.Errorf(pb.Code_CODE_TOO_LARGE,
			"the queue is full, with %d jobs of %s that have not ended; the limits are %d and %s",
			live, bytesText(int64(t.liveBytes)), maxLiveJobs, bytesText(maxLiveBytes))
	}
	t.lastSerial = serial
	t.serials.Set(j.id(), serial)
	t.save(j)
	return &pb.JobResult{Job: j.Job}, nil
}

// neverFits returns why a job could not start even if every node were up and idle, or "" if it could.
func (v *View) neverFits(j *job) string {
	if limit, capped := v.caps.Get(j.team()); capped && j.shape.total > limit {
		return fmt.Sprintf("it asks for %s, and the cap of team %s is %d", count(j.shape.total, "GPU"), j.team(), limit)
	}
	var labelled, suitable, gpus int
	var largest resources
	for _, n := range v.nodes.Scan {
		if !n.matches(j) {
			continue
		}
		size := n.size()
		labelled++
		largest = largest.plus(size.minus(largest))
		if size.covers(j.shape.each) {
			if suitable, gpus = suitable+1, gpus+size.gpus; suitable >= j.shape.nodes && gpus >= j.shape.total {
				return ""
			}
		}
	}
	asks := "it asks for " + j.shape.String()
	switch {
	case v.nodes.Len() == 0:
		return "the cluster has no nodes; run `muster agent` on each machine first"
	case labelled == 0:
		return "no node has the labels " + j.shape.labels.Value()
	case suitable == 0:
		return fmt.Sprintf("%s, and no node is that large: the most on any is %s, %s and %s of memory",
			asks, count(largest.gpus, "GPU"), count(int(largest.cpus), "CPU"), bytesText(largest.memory))
	}
	return fmt.Sprintf("%s, and the cluster has only %s, with %s in all",
		asks, count(suitable, "such node"), count(gpus, "GPU"))
}

func (t *Table) setCap(set *pb.SetTeamCap) (*pb.JobResult, *pb.Error) {
	switch _, capped := t.caps.Get(set.GetTeam()); {
	case set.Gpus == nil:
		t.caps.Delete(set.GetTeam())
	case !capped && t.caps.Len() >= maxCappedTeams:
		return nil, pb.Errorf(pb.Code_CODE_TOO_LARGE, "%d teams already have a cap, which is the limit", maxCappedTeams)
	default:
		t.caps.Set(set.GetTeam(), int(set.GetGpus()))
	}
	t.host.Wake(PlanTopic)
	return &pb.JobResult{Teams: []*pb.Team{t.describeTeam(set.GetTeam())}}, nil
}
