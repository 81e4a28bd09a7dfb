package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// CheckpointsKept is the promise that Config.Checkpoints adds.
const CheckpointsKept = "no saved checkpoint is lost"

const (
	trainers   = 2
	trainerTTL = 3 * time.Second
	// lookPeriod is how often the jobs' storage is read.
	lookPeriod = 100 * time.Millisecond
	// maxFills is the number of faulty nodes that a job survives.
	maxFills       = 3
	checkpointPath = "ranks/0/models/last.pt"
	// trainerScript rewrites its checkpoint in place, in two halves, so that a kill often cuts it off.
	trainerScript = `cd "$MUSTER_MODELS_DIR"; found=$(cat last.pt 2>/dev/null || echo none)
echo "$MUSTER_JOB_ID $MUSTER_ATTEMPT [$found]" >>"$LEDGER" || exit
step=0; [ "${found%-*}" = "${found#*-}" ] && [ "$found" != none ] && step=${found%-*}
while :; do
	step=$((step + 1))
	{ printf %s- $step && sleep $HALF && printf %s $step; } >last.pt || exit
	sleep 0.3
done`
)

// checkpointLoad runs jobs that write numbered checkpoints, on agents of their own that suffer faults.
type checkpointLoad struct {
	fleet
	// mount is a link to disk, which an outage takes away.
	disk, mount string
	// fills, like the agents, belongs to the loop that injects faults.
	fills int

	mu       sync.Mutex
	saved    []check.Checkpoint
	latest   [trainers]check.Checkpoint
	injected int
	failure  error
}

// A nodeFault is applied to the node of a job that has just saved a checkpoint, and is undone before it returns.
type nodeFault func(l *checkpointLoad, agent *helper, job *pb.Job) error

var nodeFaults = []nodeFault{
	(*checkpointLoad).kill, (*checkpointLoad).empty, (*checkpointLoad).fill,
	(*checkpointLoad).pause, (*checkpointLoad).killInOutage,
}

func (l *checkpointLoad) start(ctx, starting context.Context) error {
	l.disk, l.mount = filepath.Join(l.Dir, "storage"), filepath.Join(l.Dir, "mount")
	// These agents offer no GPUs, so the other jobs keep away.
	err := l.startAgents(ctx, starting, "saver", "",
		"--gpus=0", "--label=for=checkpoints", fmt.Sprint("--node-ttl=", trainerTTL))
	err = errors.Join(err, os.Mkdir(l.disk, 0o700), os.Symlink(l.disk, l.mount))
	half := "0.2"
	if runtime.GOOS != "linux" { // nothing tells there that a file is open, so it must not lie still
		half = "0"
	}
	for i := 0; i < trainers && err == nil; i++ {
		_, err = l.store.SubmitJob(starting, &pb.JobSpec{
			Id: trainerID(i), Command: trainerScript, MaxRestarts: new(uint32(1000)),
			EnvironmentVariables: map[string]string{"LEDGER": l.ledger, "HALF": half},
			Resources: &pb.JobResources{InstanceCount: 1,
				NodeLabels: map[string]string{"for": "checkpoints"}},
			CheckpointStorage: &pb.CheckpointStorage{Type: "shared_fs", HostPath: l.mount, SyncPeriodMs: 100},
		})
	}
	if err != nil {
		return err
	}
	for i := range trainers {
		l.loops.Go(func() {
			for wake.After(l.ctx, lookPeriod) {
				l.look(i)
			}
		})
	}
	l.loops.Go(l.injectFaults)
	return nil
}

func trainerID(i int) string { return fmt.Sprint("trainer", i+1) }

// look notes the checkpoint that a job's manifest lists, if the job's attempt was still its latest afterwards.
func (l *checkpointLoad) look(trainer int) {
	job, err := l.store.Job(l.ctx, trainerID(trainer))
	if err != nil {
		return
	}
	if status := job.GetStatus(); status.GetState().Final() {
		l.fail(fmt.Errorf("%s ended as %s: %s", trainerID(trainer), status.GetState().Word(), status.GetReason()))
	}
	if job.GetStatus().GetState() != pb.JobState_JOB_STATE_RUNNING {
		return
	}
	folders := job.GetTasks()[0].GetStatus().GetWork().GetFolders()
	if len(folders) == 0 {
		return
	}
	folder := filepath.Join(l.disk, folders[0])
	manifest, _ := os.ReadFile(filepath.Join(folder, outputs.ManifestName)) // it has none at first
	if !strings.Contains(string(manifest), `"`+checkpointPath+`"`) {
		return
	}
	content, _ := os.ReadFile(filepath.Join(folder, checkpointPath)) // if it is gone, the check says so
	now, err := l.store.Job(l.ctx, trainerID(trainer))
	if err != nil || now.GetStatus().GetVersion() != job.GetStatus().GetVersion() {
		return
	}
	seen := check.Checkpoint{Job: trainerID(trainer), Attempt: job.GetStatus().GetAttempt(), Saved: true,
		Content: string(content)}
	l.mu.Lock()
	defer l.mu.Unlock()
	if seen != l.latest[trainer] {
		l.saved, l.latest[trainer] = append(l.saved, seen), seen
	}
}

func (l *checkpointLoad) fail(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.failure = cmp.Or(l.failure, err)
}

// injectFaults waits before each fault until every job has saved a whole checkpoint in its present attempt. Without
// one, a job that loses its node is right to fail.
func (l *checkpointLoad) injectFaults() {
	for done := 0; wake.After(l.ctx, lookPeriod); {
		var jobs []*pb.Job
		for i := range trainers {
			job, _ := l.store.Job(l.ctx, trainerID(i)) // it is then not running, as far as is known
			l.mu.Lock()
			seen := l.latest[i]
			l.mu.Unlock()
			if s := job.GetStatus(); s.GetState() == pb.JobState_JOB_STATE_RUNNING && s.GetAttempt() == seen.Attempt &&
				seen.Whole() {
				jobs = append(jobs, job)
			}
		}
		if len(jobs) < trainers {
			continue
		}
		job := jobs[done%trainers]
		victim := slices.IndexFunc(l.agents, func(h *helper) bool { return h.name == job.GetTasks()[0].GetNode() })
		if err := nodeFaults[done%len(nodeFaults)](l, l.agents[victim], job); err != nil {
			l.fail(err)
			return
		}
		done++
		l.mu.Lock()
		l.injected = done
		l.mu.Unlock()
	}
}

// awaitLoss returns once the cluster has ended a job's attempt.
func (l *checkpointLoad) awaitLoss(job *pb.Job) {
	for wake.After(l.ctx, lookPeriod) {
		if now, err := l.store.Job(l.ctx, job.GetSpec().GetId()); err == nil &&
			(now.GetStatus().GetAttempt() > job.GetStatus().GetAttempt() || now.GetStatus().GetState().Final()) {
			return
		}
	}
}

func (l *checkpointLoad) kill(agent *helper, job *pb.Job) error {
	err := agent.restart()
	if err == nil {
		l.awaitLoss(job)
	}
	return err
}

// empty brings a node back with nothing on its disk.
func (l *checkpointLoad) empty(agent *helper, job *pb.Job) error {
	agent.stop()
	l.awaitLoss(job) // until its lease ends, its name is taken
	if l.ctx.Err() != nil {
		return nil
	}
	return errors.Join(os.RemoveAll(filepath.Join(l.Dir, agent.name)), agent.restart())
}

// pause outlasts the agent's lease, while its job writes on.
func (l *checkpointLoad) pause(agent *helper, job *pb.Job) error {
	agent.Signal(syscall.SIGSTOP)
	defer agent.Signal(syscall.SIGCONT)
	l.awaitLoss(job)
	wake.After(l.ctx, time.Second)
	return nil
}

func (l *checkpointLoad) fill(agent *helper, job *pb.Job) error {
	if runtime.GOOS != "linux" || l.fills == maxFills {
		return l.kill(agent, job)
	}
	l.fills++
	defer refuseWrites(agent.PID())()
	refuseWrites(int(job.GetTasks()[0].GetStatus().GetProcesses()[0].GetPid()))
	l.awaitLoss(job)
	return nil
}

// killInOutage kills an agent whose upload is pending because storage is unreachable.
func (l *checkpointLoad) killInOutage(agent *helper, job *pb.Job) error {
	if err := os.Remove(l.mount); err != nil {
		return err
	}
	wake.After(l.ctx, time.Second)
	return errors.Join(l.kill(agent, job), os.Symlink(l.disk, l.mount))
}

func (l *checkpointLoad) judge() (resumes, injected int, _ error) {
	starts, err := check.ParseStarts(l.readLedger())
	l.mu.Lock()
	defer l.mu.Unlock()
	if err = errors.Join(err, l.failure); err == nil {
		resumes, err = check.CheckpointsKept(slices.Concat(l.saved, starts))
	}
	if err == nil && min(l.injected, resumes) < len(nodeFaults) {
		err = fmt.Errorf("%w: the jobs have not yet come through each kind of fault", check.ErrInconclusive)
	}
	return resumes, l.injected, err
}

func (l *checkpointLoad) hasEnough() bool {
	_, _, err := l.judge()
	return !errors.Is(err, check.ErrInconclusive)
}

// finish stops the jobs and their agents, and judges them.
func (l *checkpointLoad) finish(context.Context) []check.Finding {
	resumes, injected, err := l.judge()
	l.close()
	evidence := fmt.Sprintf("%d saves seen, %d faults on nodes, %d resumes", len(l.saved), injected, resumes)
	return []check.Finding{check.Judge(CheckpointsKept, err, evidence)}
}
