package clustertest

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/testkit/needs"
)

// printRankArgs returns the arguments of a "muster run" whose ranks print their rank.
func printRankArgs(flags ...string) []string {
	return slices.Concat([]string{"run"}, flags, []string{"--", "sh", "-c", `echo "is $RANK/$WORLD_SIZE, here $LOCAL_RANK/$LOCAL_WORLD_SIZE"; echo "on $GROUP_RANK/$GROUP_WORLD_SIZE"`})
}

func placesIn(output string) []string {
	return slices.Sorted(slices.Values(allMatches(`\] is (.*)`, output)))
}

func TestRunFindsItsPlace(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	for name, test := range map[string]struct {
		flags, shared []string
		tasks         []string // each one's own settings, with semicolons between
		found         string   // by the last
		places        []string
		groups        []string // in the order of the tasks
	}{
		"Slurm": {
			shared: []string{"SLURM_JOB_ID=77", "SLURM_STEP_ID=0", "SLURM_NNODES=2", "SLURM_NTASKS=3", "SLURM_STEP_TASKS_PER_NODE=2,1", "SLURM_GPUS_ON_NODE=8"},
			tasks:  []string{"SLURM_PROCID=2;SLURM_NODEID=1;SLURM_LOCALID=0", "SLURM_PROCID=1;SLURM_NODEID=0;SLURM_LOCALID=1", "SLURM_PROCID=0;SLURM_NODEID=0;SLURM_LOCALID=0"},
			found:  "found under Slurm: --rdzv-id slurm-77.0 --nnodes 3 --node-rank 0 --nproc-per-node 1\n",
			places: []string{"0/3, here 0/2", "1/3, here 1/2", "2/3, here 0/1"},
			groups: []string{"1/2", "0/2", "0/2"},
		},
		"flags win": {
			flags:  []string{"--nproc-per-node", "1", "--rdzv-id", "mine"},
			shared: []string{"SLURM_JOB_ID=78", "SLURM_NNODES=2", "SLURM_NTASKS=2", "SLURM_GPUS_ON_NODE=8"},
			tasks:  []string{"SLURM_PROCID=0", "SLURM_PROCID=1"},
			found:  "the flags overrule what Slurm suggests: --rdzv-id slurm-78 --nproc-per-node 8\n",
			places: []string{"0/2, here 0/1", "1/2, here 0/1"},
			groups: []string{"0/2", "1/2"},
		},
		"jobs of their own": {
			flags:  []string{"--nnodes", "1"},
			shared: []string{"SLURM_JOB_ID=79", "SLURM_NTASKS=2"},
			tasks:  []string{"SLURM_PROCID=0", "SLURM_PROCID=1"},
			found:  "this is node 0 of 1",
			places: []string{"0/1, here 0/1", "0/1, here 0/1"},
			groups: []string{"0/1", "0/1"},
		},
		"Kubernetes": {
			flags:  []string{"--nnodes", "2"},
			tasks:  []string{"JOB_COMPLETION_INDEX=1;HOSTNAME=train-1", "JOB_COMPLETION_INDEX=0;HOSTNAME=train-0"},
			found:  "found under Kubernetes: --rdzv-id k8s-train",
			places: []string{"0/2, here 0/1", "1/2, here 0/1"},
			groups: []string{"1/2", "0/2"},
		},
		"Philly": {
			shared: []string{"PHILLY_RUNTIME_CONFIG=" + filepath.Join(moduleRoot, "internal/launch/discover/testdata/philly.json")},
			tasks:  []string{"SSH_CONNECTION=::1 5 fd00::8 2200", "SSH_CONNECTION=::1 5 10.0.0.7 2201", "SSH_CONNECTION=::1 5 10.0.0.7 2200"},
			found:  "--nnodes 3 --node-rank 0 --nproc-per-node 2\n",
			places: []string{"0/6, here 0/2", "1/6, here 1/2", "2/6, here 0/1", "3/6, here 0/3", "4/6, here 1/3", "5/6, here 2/3"},
			groups: []string{"2/3", "2/3", "2/3", "1/3", "0/3", "0/3"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			var tasks []*process
			for _, own := range test.tasks {
				tasks = append(tasks, start(t, withEnv(c.muster(printRankArgs(test.flags...)...), slices.Concat(test.shared, strings.Split(own, ";"))...)))
			}
			var output string
			for _, task := range tasks {
				output += task.succeed()
			}
			assert.Equal(t, test.places, placesIn(output))
			assert.Equal(t, test.groups, allMatches(`\] on (.*)`, output))
			assert.Contains(t, tasks[len(tasks)-1].Stderr(), test.found)
		})
	}
}

func TestRunRefusesToGuessItsPlace(t *testing.T) {
	t.Parallel()
	for setting, want := range map[string]string{
		"JOB_COMPLETION_INDEX=2":        "Kubernetes makes this node 2, but does not say of how many; give --nnodes",
		"PHILLY_RUNTIME_CONFIG=missing": "read PHILLY_RUNTIME_CONFIG: open missing",
	} {
		ended := run(t, withEnv(muster(t, printRankArgs()...), setting))
		assert.Equal(t, 2, ended.status)
		assert.Contains(t, ended.stderr, want)
	}
}

func TestRunUnderMpirun(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	const tasks = 3
	mpirun, c := needs.Program(t, "mpirun"), startCluster(t, 1)
	args := slices.Concat([]string{"--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", fmt.Sprint(tasks), binary(t)},
		printRankArgs("--endpoints", c.Endpoints()[0]))
	job := start(t, exec.Command(mpirun, args...))
	assert.Equal(t, []string{"0/3, here 0/3", "1/3, here 1/3", "2/3, here 2/3"}, placesIn(job.succeed()))
	assert.Len(t, allMatches(`(found under Open MPI: --rdzv-id mpi-\S+ --nnodes 3)`, job.Stderr()), tasks)
}
