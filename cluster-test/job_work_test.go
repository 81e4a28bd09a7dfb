package clustertest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/jobfile"
	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
	pb "github.com/muster/muster/proto/muster/v1"
)

// storedJob is a scriptJob on the agent a1 that runs in its models folder, and is copied to host.
func (f *fleet) storedJob(id, host, script string) *pb.JobSpec {
	spec := f.scriptJob(id, 1, 0, "cd $MUSTER_MODELS_DIR; "+script)
	spec.Resources.NodeLabels = map[string]string{"agent": "a1"}
	spec.CheckpointStorage = &pb.CheckpointStorage{Type: "shared_fs", HostPath: host, SyncPeriodMs: 100}
	return spec
}

// storedFile returns a file from the storage folder of a job's first task, or nothing.
func storedFile(job *pb.Job, name string) string {
	folders := job.GetTasks()[0].GetStatus().GetWork().GetFolders()
	text, _ := os.ReadFile(filepath.Join(job.GetSpec().GetCheckpointStorage().GetHostPath(), folders[0], name))
	return string(text)
}

func awaitStored(t *testing.T, job *pb.Job, name string) {
	eventually(t, name+" is stored", func() bool {
		return strings.Contains(storedFile(job, outputs.ManifestName), name)
	})
}

func TestTheNextAgentFinishesALastCopyAndOnlyThenIsTheJobDone(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	f, host := startFleet(t), filepath.Join(t.TempDir(), "mount")
	for _, id := range []string{"patient", "hasty"} {
		f.submit(f.storedJob(id, host, "echo final >model.pt"))
		f.awaitJob(id, func(job *pb.Job) bool { return job.GetStatus().GetSaving() })
	}
	wait := start(t, f.muster("job", "wait", "patient"))
	f.agents[0].Kill()
	assert.Contains(t, start(t, f.muster("job", "why", "patient")).succeed(), "once a1 has made the last copy")

	start(t, f.muster("job", "kill", "hasty")).succeed()
	unsaved := run(t, f.muster("job", "wait", "hasty"))
	assert.Equal(t, 1, unsaved.status)
	assert.Contains(t, unsaved.stderr, "succeeded, but the outputs on node a1 are not saved to storage")

	require.NoError(t, os.Mkdir(host, 0o700))
	f.restartAgent(f.agents[0])
	assert.Equal(t, "succeeded\n", wait.succeed())
	job := f.awaitEnd("patient", pb.JobState_JOB_STATE_SUCCEEDED)
	assert.Equal(t, "final\n", storedFile(job, "ranks/0/models/model.pt"))
}

func TestAJobResumesFromStorageAfterItsAgentIsKilledInASave(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	f := startFleet(t)
	f.submit(f.storedJob("train", t.TempDir(), `echo "attempt $MUSTER_ATTEMPT found [$(cat last.pt)]"
		[ $MUSTER_ATTEMPT = 1 ] && echo step 90000 >last.pt
		gate save$MUSTER_ATTEMPT; exec 3>last.pt; echo half >&3; echo "attempt $MUSTER_ATTEMPT is saving"; sleep 600`))
	agent, first := f.agents[0], f.awaitRunning("train", 1)
	awaitStored(t, first, "last.pt")
	// The second attempt has the workspace, and the third an empty disk.
	for attempt := uint32(1); attempt < 3; attempt++ {
		f.open(fmt.Sprint("save", attempt))
		f.awaitPrinted(first, 0, 0, fmt.Sprintf(`(attempt %d is saving)`, attempt))
		agent.Kill()
		if attempt == 2 {
			require.NoError(t, os.RemoveAll(agent.workDir))
			f.awaitJob("train", func(job *pb.Job) bool { return job.GetStatus().GetRestarts() == 2 })
		}
		f.restartAgent(agent)
		found := f.awaitPrinted(f.awaitRunning("train", attempt+1), 0, 0,
			fmt.Sprintf(`attempt %d found \[(.*)\]`, attempt+1))
		assert.Equal(t, "step 90000", found)
	}
	assert.Equal(t, "step 90000\n", storedFile(first, "ranks/0/models/last.pt"))
}

func TestATorchSaveThatIsStoppedLeavesTheLastCheckpointInStorage(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	python := needs.Torch(t)
	f := startFleet(t)
	f.submit(f.storedJob("train", t.TempDir(), `exec `+python+` -c '
import os, time, torch
class Slow:
    def __reduce__(self):
        print("saving", flush=True)
        time.sleep(600)
torch.save({"step": 1000, "w": torch.ones(1000)}, "last.pt")
while not os.path.exists(os.environ["DIR"] + "/next"):
    time.sleep(0.05)
torch.save({"step": 2000, "x": Slow()}, "last.pt")'`))
	job := f.awaitRunning("train", 1)
	awaitStored(t, job, "last.pt")
	var whole []byte
	eventually(t, "all of it is stored", func() bool {
		whole, _ = os.ReadFile(filepath.Join(f.workspace(job, 0).Folder(0, "models"), "last.pt"))
		return strings.Contains(string(whole), "PK\x05\x06") &&
			storedFile(job, "ranks/0/models/last.pt") == string(whole)
	})
	f.open("next")
	f.awaitPrinted(job, 0, 0, `(saving)`)
	start(t, f.muster("job", "stop", "train", "--wait")).succeed()
	assert.Contains(t, start(t, f.muster("job", "show", "train")).succeed(),
		"saved to storage; 1 may have been cut off")
	assert.Equal(t, string(whole), storedFile(job, "ranks/0/models/last.pt"))
}

func TestAJobWithAnAbsoluteOutputIsNotRestartedBesideItself(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	f := startFleet(t)
	spec := f.scriptJob("train", 1, 1, `while :; do echo $MUSTER_ATTEMPT >>${{outputs.o}}/steps; sleep 0.02; done`)
	spec.Outputs = map[string]*pb.JobData{"o": {Path: f.dir}}
	agent := f.agentOf(f.awaitRunning(f.submit(spec), 1), 0)
	agent.Signal(syscall.SIGSTOP)
	eventually(t, "the job awaits its node", func() bool {
		return strings.Contains(run(t, f.muster("job", "why", "train")).stdout, "may still be running on "+agent.name)
	})
	f.awaitEnd(f.submit(f.scriptJob("later", 2, gpusPerAgent, "true")), pb.JobState_JOB_STATE_SUCCEEDED)
	agent.Signal(syscall.SIGCONT)
	var steps []string
	eventually(t, "the second attempt has written a while", func() bool {
		text, _ := os.ReadFile(filepath.Join(f.dir, "steps"))
		steps = strings.Fields(string(text))
		return strings.Count(string(text), "2") > 10
	})
	assert.True(t, steps[0] == "1" && slices.IsSorted(steps), "the attempts overlapped: %v", steps)
}

// The kernel runs out, on a tmpfs that only the test's own host sees.
func TestANodeWithAFullDiskCostsItsJobsNothingAndIsDrained(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	hosts := startHosts(t, "h1")
	c := startClusterOn(t, hosts, "--unsafe-open-jobs")
	f := c.startAgents(nil, func(_ int, args ...string) *exec.Cmd { return c.musterOn(hosts[0], args...) })
	full := f.agents[0]
	full.Signal(syscall.SIGTERM)
	full.succeed()
	start(t, hosts[0].Command("mount", "--no-mtab", "-t", "tmpfs", "-o", "size=16m", "tmpfs", full.workDir)).succeed()
	f.restartAgent(full)
	first := f.scriptJob("first", 1, 0, "true")
	first.Resources.NodeLabels = map[string]string{"agent": full.name}
	f.awaitEnd(f.submit(first), pb.JobState_JOB_STATE_SUCCEEDED)
	filler := filepath.Join(full.workDir, "filler")
	eventually(t, "the agent's first probe has given its room back", func() bool {
		return run(t, hosts[0].Command("test", "-e", filepath.Join(full.workDir, "jobs/probe"))).status != 0
	})
	assert.Contains(t, run(t, hosts[0].Command("sh", "-c", `cat /dev/zero >"$0"`, filler)).stderr, "No space")

	var requeues uint32
	for i := range 12 {
		f.submit(f.scriptJob(fmt.Sprint("job", i), 1, 0,
			"head -c 100000 /dev/zero >$MUSTER_RESULT_DIR/out && gate end"))
	}
	eventually(t, "the node is drained", func() bool {
		return strings.Contains(run(t, c.musterOn(hosts[0], "node", "list")).stdout,
			"draining (its work directory cannot be written: no space")
	})
	f.open("end")
	for i := range 12 {
		status := f.awaitEnd(fmt.Sprint("job", i), pb.JobState_JOB_STATE_SUCCEEDED).GetStatus()
		assert.Zero(t, status.GetRestarts())
		requeues += status.GetRequeues()
	}
	assert.NotZero(t, requeues)

	start(t, hosts[0].Command("rm", filler)).succeed()
	first.Id = "last"
	f.awaitEnd(f.submit(first), pb.JobState_JOB_STATE_SUCCEEDED)
}

// moveToA2 stops and empties a1 once a storedJob has printed "saved" there, so that only storage has the job's files.
// It gives a1's label to a2, and returns the job's second attempt.
func (f *fleet) moveToA2(id string) *pb.Job {
	f.awaitPrinted(f.awaitRunning(id, 1), 0, 0, `(saved)`)
	a1, a2 := f.agents[0], f.agents[1]
	for _, agent := range []*fleetAgent{a1, a2} {
		agent.Signal(syscall.SIGTERM)
		agent.succeed()
	}
	require.NoError(f.t, os.RemoveAll(a1.workDir))
	command := a2.command
	a2.command = func() *exec.Cmd {
		cmd := command()
		cmd.Args = append(cmd.Args, "--label", "agent=a1")
		return cmd
	}
	f.restartAgent(a2)
	return f.awaitRunning(id, 2)
}

func TestAJobResumesFromS3(t *testing.T) {
	needs.Integration(t)
	binary(t)
	require.NoError(t, buildSync())
	withoutClouds(t)
	t.Setenv("PATH", binaryDir+":"+os.Getenv("PATH"))
	s3, _ := seaweedServer(t)
	s3.start()
	f := startFleet(t)
	eventually(t, "S3 is up", s3.ready)
	spec := f.storedJob("train", "", `
		if [ $MUSTER_ATTEMPT = 2 ]; then
			echo "found [$(echo * $(stat -c %a latest/w) $(cmp latest/w $DIR/w && cat last.bin))]"; sleep 600
		fi
		mkdir step-900; head -c 20M /dev/urandom | tee $DIR/w >step-900/w; chmod 640 step-900/w; ln -s step-900 latest
		echo old >old.bin; echo step 900 >last.bin; gate stored
		rm old.bin; exec 3>last.bin; echo half >&3; echo saved; sleep 600`)
	var err error
	spec.CheckpointStorage, spec.Secrets, err = jobfile.ReadStorage(storageFile(t, s3.block+", sync_period: 200ms"))
	require.NoError(t, err)
	folder := f.awaitRunning(f.submit(spec), 1).GetTasks()[0].GetStatus().GetWork().GetFolders()[0]
	store := openStorage(t, s3.block)
	eventually(t, "the checkpoint is stored", func() bool {
		var manifest strings.Builder
		_ = store.Get(testContext(t), folder+"/"+outputs.ManifestName, &manifest) // it may not be there yet
		return strings.Contains(manifest.String(), `last.bin":{"size":9,`)
	})
	f.open("stored")
	job := f.moveToA2("train")
	assert.Equal(t, "last.bin latest step-900 640 step 900", f.awaitPrinted(job, 0, 0, `found \[(.*)\]`))
}

func TestAJobResumesFromWhatTheReleasesAgentStored(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	released := theRelease(t)
	f := startFleet(t)
	a1 := f.agents[0]
	a1.Signal(syscall.SIGTERM)
	a1.succeed()
	command := a1.command
	a1.command = func() *exec.Cmd {
		cmd := command()
		cmd.Path = released.muster
		return cmd
	}
	f.restartAgent(a1)
	f.submit(f.storedJob("train", t.TempDir(), `echo "found [$(cat last.pt ../../../code/outputs/state | xargs)]"
		echo step 90000 >last.pt; mkdir -p ../../../code/outputs; echo epoch 3 >../../../code/outputs/state
		echo saved; sleep 600`))
	job := f.moveToA2("train")
	require.Nil(t, job.GetSources()[0].GetWork(), "the release's agent reports no work")
	assert.Equal(t, "step 90000 epoch 3", f.awaitPrinted(job, 0, 0, `found \[(.*)\]`))
}

// Until an agent has said so, no job that has checkpoints is placed on its node.
func TestAnAgentSaysThatItRestoresFilesOnceItsClusterIsUpgraded(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	c := startConfigured(t, testbed.Config{Binary: theRelease(t).muster, Size: 1})
	start(t, c.muster("agent", "--name", "early", "--work-dir", t.TempDir(), "--gpus", "0")).waitLine("registered")
	member := c.Members[0]
	require.NoError(t, member.Terminate(testContext(t)))
	member.Binary = binary(t)
	require.NoError(t, member.Restart())
	store := c.client()
	eventually(t, "the agent has registered again", func() bool {
		nodes, err := store.Nodes(testContext(t))
		require.NoError(t, err)
		return nodes[0].GetNode().GetSpec().GetRestoresFiles()
	})
}
