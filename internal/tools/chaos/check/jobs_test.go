package check

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestJobChecksCatchEachKindOfFault(t *testing.T) {
	const sound = `began a 1 0 n 0
began b 1 0 n 1
done a 1 0 n 0
runs b 1 0 n 1
began c 1 0 n 0,1
done c 1 0 n 0,1
began b 2 0 m 0
done b 2 0 m 0
began d 1 0 n 0
done d 1 0 n 0
`
	judge := func(text string, change func(jobs []Job)) error {
		var jobs []Job
		for _, id := range []string{"a", "b", "c", "d"} {
			jobs = append(jobs, Job{ID: id, Ended: &pb.Job{
				Spec: &pb.JobSpec{Resources: &pb.JobResources{InstanceCount: 1}}, Status: &pb.JobStatus{State: pb.JobState_JOB_STATE_SUCCEEDED, Attempt: 1},
			}})
		}
		jobs[1].Ended.Status.Attempt, jobs[1].Ended.Status.Evictions = 2, 1
		change(jobs)
		ledger, err := ParseLedger(text)
		require.NoError(t, err)
		return errors.Join(JobsRunOnce(jobs, ledger), GPUsExclusive(ledger))
	}
	asItIs := func([]Job) {}
	require.NoError(t, judge(sound, asItIs))
	require.ErrorIs(t, judge("", func(jobs []Job) { clear(jobs) }), ErrInconclusive)
	for says, text := range map[string]string{
		"began twice":         sound + "began d 1 0 m 1\n",
		"nobody was told":     sound + "began e 1 0 m 1\n",
		"no record of it":     sound + "began d 2 0 m 1\n",
		"ran on after":        sound + "runs b 1 0 o 1\n",
		"never finished":      strings.Replace(sound, "done c", "runs c", 1),
		"both ran on GPU 1 o": strings.Replace(sound, "done c", "runs b 1 0 n 1\ndone c", 1),
	} {
		require.ErrorContains(t, judge(text, asItIs), says)
	}
	for says, change := range map[string]func([]Job){
		"was lost":        func(jobs []Job) { jobs[0].Err = errors.New("no such job") },
		"ended as failed": func(jobs []Job) { jobs[0].Ended.Status.State = pb.JobState_JOB_STATE_FAILED },
		"had 2 attempts":  func(jobs []Job) { jobs[1].Ended.Status.Evictions = 0 },
	} {
		require.ErrorContains(t, judge(sound, change), says)
	}
}
