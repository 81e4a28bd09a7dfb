package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/testbed"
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

// checkpointLoad runs jobs that write numbered checkpoints, on agents of their own that suffer faults. It is nil in a
// run without such jobs.
type checkpointLoad struct {
	*run
	store *client.Client
	// mount is a link to disk, which an outage takes away.
	ledger, disk, mount string
	stop                context.CancelFunc
	loops               sync.WaitGroup
	// agents and fills belong to the loop that injects faults, while that runs.
	agents [agents]*testbed.Process
	fills  int

	mu       sync.Mutex
	saved    []check.Checkpoint
	latest   [trainers]check.Checkpoint
	injected int
	failure  error
}

// A nodeFault is applied to the node of a job that has just saved a checkpoint, and is undone before it returns.
type nodeFault func(l *checkpointLoad, ctx context.Context, agent int, job *pb.Job) error

var nodeFaults = []nodeFault{
	(*checkpointLoad).kill, (*checkpointLoad).empty, (*checkpointLoad).fill,
	(*checkpointLoad).pause, (*checkpointLoad).killInOutage,
}

// startCheckpoints returns a load to be closed, even with an error.
func (r *run) startCheckpoints(ctx, starting context.Context) (_ *checkpointLoad, err error) {
	if !r.Checkpoints {
		return nil, nil
	}
	dir, err := filepath.Abs(r.Dir)
	if err != nil {
		return nil, err
	}
	l := &checkpointLoad{
		run: r, ledger: filepath.Join(dir, "checkpoints.ledger"),
		disk: filepath.Join(dir, "storage"), mount: filepath.Join(dir, "mount"),
	}
	if l.store, err = client.New(client.Config{Endpoints: r.cluster.Endpoints()}); err != nil {
		return nil, err
	}
	ctx, l.stop = context.WithCancel(ctx)
	err = errors.Join(os.Mkdir(l.disk, 0o700), os.Symlink(l.disk, l.mount))
	for i := 0; i < agents && err == nil; i++ {
		if err = l.startAgent(i); err == nil {
			_, err = l.agents[i].WaitLine(starting, registered)
		}
	}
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
		return l, err
	}
	for i := range trainers {
		l.loops.Go(func() {
			for wake.After(ctx, lookPeriod) {
				l.look(ctx, i)
			}
		})
	}
	l.loops.Go(func() { l.injectFaults(ctx) })
	return l, nil
}

func trainerID(i int) string   { return fmt.Sprint("trainer", i+1) }
func trainerNode(i int) string { return fmt.Sprint("saver", i+1) }

func (l *checkpointLoad) workDir(agent int) string { return filepath.Join(l.Dir, trainerNode(agent)) }

// startAgent offers no GPUs, so the other jobs keep away.
func (l *checkpointLoad) startAgent(i int) error {
	cmd := exec.Command(l.Binary, "agent", "--endpoints="+strings.Join(l.cluster.Endpoints(), ","),
		"--name="+trainerNode(i),
		"--gpus=0", "--label=for=checkpoints", fmt.Sprint("--node-ttl=", trainerTTL), "--work-dir="+l.workDir(i))
	cmd.Env = append(testbed.Environ(), "CUDA_VISIBLE_DEVICES=")
	log := l.workDir(i) + ".log"
	started, err := testbed.StartProcess(cmd, log, log)
	if err == nil {
		l.agents[i] = started
	}
	return err
}

// look notes the checkpoint that a job's manifest lists, if the job's attempt was still its latest afterwards.
func (l *checkpointLoad) look(ctx context.Context, trainer int) {
	job, err := l.store.Job(ctx, trainerID(trainer))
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
	now, err := l.store.Job(ctx, trainerID(trainer))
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
	if l.failure == nil {
		l.failure = err
	}
}

// injectFaults waits before each fault until every job has saved a whole checkpoint in its present attempt. Without
// one, a job that loses its node is right to fail.
func (l *checkpointLoad) injectFaults(ctx context.Context) {
	for done := 0; wake.After(ctx, lookPeriod); {
		var jobs []*pb.Job
		for i := range trainers {
			job, _ := l.store.Job(ctx, trainerID(i)) // it is then not running, as far as is known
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
		job, victim := jobs[done%trainers], 0
		for trainerNode(victim) != job.GetTasks()[0].GetNode() {
			victim++
		}
		if err := nodeFaults[done%len(nodeFaults)](l, ctx, victim, job); err != nil {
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
func (l *checkpointLoad) awaitLoss(ctx context.Context, job *pb.Job) {
	for wake.After(ctx, lookPeriod) {
		if now, err := l.store.Job(ctx, job.GetSpec().GetId()); err == nil &&
			(now.GetStatus().GetAttempt() > job.GetStatus().GetAttempt() || now.GetStatus().GetState().Final()) {
			return
		}
	}
}

func (l *checkpointLoad) kill(ctx context.Context, agent int, job *pb.Job) error {
	l.agents[agent].Kill()
	err := l.startAgent(agent)
	if err == nil {
		l.awaitLoss(ctx, job)
	}
	return err
}

// empty brings a node back with nothing on its disk.
func (l *checkpointLoad) empty(ctx context.Context, agent int, job *pb.Job) error {
	l.agents[agent].Kill()
	if l.awaitLoss(ctx, job); ctx.Err() != nil { // until its lease ends, its name is taken
		return l.startAgent(agent)
	}
	if err := os.RemoveAll(l.workDir(agent)); err != nil {
		return err
	}
	return l.startAgent(agent)
}

// pause outlasts the agent's lease, while its job writes on.
func (l *checkpointLoad) pause(ctx context.Context, agent int, job *pb.Job) error {
	l.agents[agent].Signal(syscall.SIGSTOP)
	defer l.agents[agent].Signal(syscall.SIGCONT)
	l.awaitLoss(ctx, job)
	wake.After(ctx, time.Second)
	return nil
}

func (l *checkpointLoad) fill(ctx context.Context, agent int, job *pb.Job) error {
	if runtime.GOOS != "linux" || l.fills == maxFills {
		return l.kill(ctx, agent, job)
	}
	l.fills++
	defer refuseWrites(l.agents[agent].PID())()
	refuseWrites(int(job.GetTasks()[0].GetStatus().GetProcesses()[0].GetPid()))
	l.awaitLoss(ctx, job)
	return nil
}

// killInOutage kills an agent whose upload is pending because storage is unreachable.
func (l *checkpointLoad) killInOutage(ctx context.Context, agent int, job *pb.Job) error {
	if err := os.Remove(l.mount); err != nil {
		return err
	}
	wake.After(ctx, time.Second)
	return errors.Join(l.kill(ctx, agent, job), os.Symlink(l.disk, l.mount))
}

func (l *checkpointLoad) judge() (resumes, injected int, _ error) {
	text, _ := os.ReadFile(l.ledger) // without it, no job has run
	starts, err := check.ParseStarts(string(text))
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
	if l == nil {
		return true
	}
	_, _, err := l.judge()
	return !errors.Is(err, check.ErrInconclusive)
}

// finish stops the jobs and their agents, and judges them.
func (l *checkpointLoad) finish() (_ []check.Finding, crashes error) {
	if l == nil {
		return nil, nil
	}
	defer l.close()
	resumes, injected, err := l.judge()
	l.stop()
	l.loops.Wait()
	for _, agent := range l.agents {
		if agent.Exited() {
			crashes = errors.Join(crashes, fmt.Errorf("an agent ended by itself:\n%s", testbed.Tail(agent.Output())))
		}
	}
	evidence := fmt.Sprintf("%d saves seen, %d faults on nodes, %d resumes", len(l.saved), injected, resumes)
	return []check.Finding{check.Judge(CheckpointsKept, err, evidence)}, crashes
}

// close may be called again.
func (l *checkpointLoad) close() {
	if l == nil {
		return
	}
	l.stop()
	l.loops.Wait()
	for _, agent := range l.agents {
		if agent != nil {
			agent.Kill()
		}
	}
	_ = l.store.Close() // nothing more is asked of it
}
