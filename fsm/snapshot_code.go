package fsm

import pb "github.com/muster/muster/proto/muster/v1"

// JobsWithCode lists the jobs that have code and have not ended. It walks the
// whole snapshot. The jobs must not be modified.
func (s *Snapshot) JobsWithCode() (jobs []*pb.JobSpec) {
	for record := range s.records {
		job := record.GetJob().GetJob().GetJob()
		if job.GetSpec().GetCode() != nil && !job.GetStatus().GetState().Final() {
			jobs = append(jobs, job.GetSpec())
		}
	}
	return jobs
}
