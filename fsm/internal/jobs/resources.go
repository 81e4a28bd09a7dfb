package jobs

import "math/bits"

// resources is a quantity of a node's GPUs, task slots, CPUs and memory.
type resources struct {
	gpus, tasks  int
	cpus, memory int64
}

func (a resources) covers(b resources) bool {
	return a.gpus >= b.gpus && a.tasks >= b.tasks && a.cpus >= b.cpus && a.memory >= b.memory
}

func (a resources) plus(b resources) resources {
	return resources{a.gpus + b.gpus, a.tasks + b.tasks, a.cpus + b.cpus, a.memory + b.memory}
}

// minus stops at zero, because jobs that share a node may ask for more than it has.
func (a resources) minus(b resources) resources {
	return resources{max(a.gpus-b.gpus, 0), max(a.tasks-b.tasks, 0), max(a.cpus-b.cpus, 0), max(a.memory-b.memory, 0)}
}

func (a resources) atMost(b resources) resources {
	return resources{min(a.gpus, b.gpus), min(a.tasks, b.tasks), min(a.cpus, b.cpus), min(a.memory, b.memory)}
}

// gpuSet has a bit for each of a node's GPUs.
type gpuSet uint64

func setOf(gpus []uint32) (set gpuSet) {
	for _, gpu := range gpus {
		set |= 1 << gpu
	}
	return set
}

func (s gpuSet) len() int { return bits.OnesCount64(uint64(s)) }

// usage sums the resources of tasks. A GPU that several tasks share counts once.
type usage struct {
	resources
	busy gpuSet
}

func (u *usage) add(each resources, gpus gpuSet) {
	u.resources = u.plus(each)
	u.busy |= gpus
	u.gpus = u.busy.len()
}
