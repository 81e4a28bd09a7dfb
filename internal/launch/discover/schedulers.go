package discover

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

func openMPI(env *variables) *Place {
	if !env.has("OMPI_COMM_WORLD_SIZE") {
		return nil
	}
	p := &Place{Scheduler: "Open MPI", Nodes: env.number(0, "OMPI_COMM_WORLD_SIZE"), Ranks: 1}
	p.NodeRank = env.index(p.Nodes, "tasks", "OMPI_COMM_WORLD_RANK")
	p.LocalTasks = env.number(p.Nodes, "OMPI_COMM_WORLD_LOCAL_SIZE")
	p.LocalTask = env.index(p.LocalTasks, "tasks on this machine", "OMPI_COMM_WORLD_LOCAL_RANK")
	if job, _ := env.text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"); job != "" {
		p.RunID = "mpi-" + job
	}
	return p
}

func slurm(env *variables) *Place {
	if !env.has("SLURM_PROCID", "SLURM_NODEID") || inSlurmShell(env) {
		return nil
	}
	machines := env.number(1, "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
	p := &Place{Scheduler: "Slurm", RunID: slurmRunID(env), Ranks: 1, LocalTasks: 1}
	p.Nodes = env.number(machines, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
	p.NodeRank = env.index(p.Nodes, "tasks", "SLURM_PROCID", "SLURM_NODEID")
	if p.Nodes <= machines {
		p.Ranks = max(env.number(1, "SLURM_GPUS_ON_NODE"), 1)
		return p
	}
	p.LocalTasks = slurmLocalTasks(env, (p.Nodes-1)/max(machines, 1)+1)
	p.LocalTask = env.index(p.LocalTasks, "tasks on this machine", "SLURM_LOCALID")
	p.Machine, p.Machines = env.number(0, "SLURM_NODEID"), machines
	return p
}

// inSlurmShell reports whether this is a batch script or a terminal. Those have a task's
// variables too, but run once however many tasks the job has.
func inSlurmShell(env *variables) bool {
	const firstSpecialStep = 0xfffffff0 // batch, extern, interactive
	step, _ := env.text("SLURM_STEP_ID", "SLURM_STEPID")
	number, _ := strconv.ParseInt(step, 10, 64)
	return step == "" && env.Getenv("ENVIRONMENT") == "BATCH" || number < 0 || number >= firstSpecialStep ||
		env.has("SLURM_PTY_PORT")
}

// slurmRunID differs for each srun of a job, and each time that the job is requeued.
func slurmRunID(env *variables) string {
	id, _ := env.text("SLURM_JOB_ID", "SLURM_JOBID")
	if id == "" {
		return ""
	}
	if step, _ := env.text("SLURM_STEP_ID", "SLURM_STEPID"); step != "" {
		id += "." + step
	}
	if requeued := env.number(0, "SLURM_RESTART_COUNT"); requeued > 0 {
		id += fmt.Sprint("-r", requeued)
	}
	return "slurm-" + id
}

var slurmTaskCount = regexp.MustCompile(`^(\d{1,9})(?:\(x(\d{1,9})\))?$`)

// slurmLocalTasks finds this machine in a list such as "4(x2),3".
func slurmLocalTasks(env *variables, otherwise int) int {
	list, name := env.text("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
	if list == "" {
		return env.number(otherwise, "SLURM_NTASKS_PER_NODE")
	}
	machine, passed := env.number(0, "SLURM_NODEID"), 0
	for item := range strings.SplitSeq(list, ",") {
		match := slurmTaskCount.FindStringSubmatch(item)
		if match == nil {
			break
		}
		tasks, _ := strconv.Atoi(match[1])
		repeats, _ := strconv.Atoi(match[2])
		if passed += max(repeats, 1); machine < passed {
			return tasks
		}
	}
	env.failf("%s is %q, which has no count for SLURM_NODEID %d", name, list, machine)
	return otherwise
}

const kubernetesNamespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

// kubernetes is for an indexed job, whose pods have the host name JOB-INDEX.
func kubernetes(env *variables) *Place {
	if !env.has("JOB_COMPLETION_INDEX") {
		return nil
	}
	p := &Place{Scheduler: "Kubernetes", NodeRank: env.number(0, "JOB_COMPLETION_INDEX"), Ranks: 1, LocalTasks: 1}
	for _, name := range []string{env.Getenv("HOSTNAME"), env.Name} {
		pod, _, _ := strings.Cut(name, ".")
		if job, found := strings.CutSuffix(pod, fmt.Sprint("-", p.NodeRank)); found {
			namespace, _ := env.ReadFile(kubernetesNamespaceFile) // not every pod has it
			p.RunID = "k8s-" + strings.TrimSuffix(job+"."+strings.TrimSpace(string(namespace)), ".")
			break
		}
	}
	return p
}
