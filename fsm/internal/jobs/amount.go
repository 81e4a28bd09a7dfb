package jobs

import "math/bits"

// amount is some of a node's resources.
type amount struct {
	gpus, tasks  int
	cpus, memory int64
}

func (a amount) covers(b amount) bool {
	return a.gpus >= b.gpus && a.tasks >= b.tasks && a.cpus >= b.cpus && a.memory >= b.memory
}

func (a amount) plus(b amount) amount {
	return amount{a.gpus + b.gpus, a.tasks + b.tasks, a.cpus + b.cpus, a.memory + b.memory}
}

// minus stops at zero: jobs that share a node may ask for more than it has.
func (a amount) minus(b amount) amount {
	return amount{max(a.gpus-b.gpus, 0), max(a.tasks-b.tasks, 0), max(a.cpus-b.cpus, 0), max(a.memory-b.memory, 0)}
}

func (a amount) atMost(b amount) amount {
	return amount{min(a.gpus, b.gpus), min(a.tasks, b.tasks), min(a.cpus, b.cpus), min(a.memory, b.memory)}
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

// usage adds up tasks. A GPU that several share counts once.
type usage struct {
	amount
	busy gpuSet
}

func (u *usage) add(each amount, gpus gpuSet) {
	u.amount, u.busy = u.plus(each), u.busy|gpus
	u.gpus = u.busy.len()
}
