package task

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/muster/muster/internal/util/lists"
)

// tensorflow gives each worker and parameter server a port and its TF_CONFIG.
// The job is done when the workers are. Parameter servers have the ranks after theirs.
type tensorflow struct{}

const (
	roleWorker = "worker"
	roleServer = "ps"
)

// tfTask is a worker or a parameter server.
type tfTask struct {
	Role       string `json:"type"`
	Index      int    `json:"index"`
	rank, node int
}

func (m tfTask) String() string { return fmt.Sprint(m.Role, "-", m.Index) }

// layout assigns the workers to the nodes in turn, and then the parameter servers.
func (tensorflow) layout(t *task) (all []tfTask) {
	d := t.spec.GetDistribution()
	workers := int(d.GetWorkerCount())
	if workers == 0 {
		workers = len(t.peers)
	}
	for rank := range workers + int(d.GetParameterServerCount()) {
		m := tfTask{roleWorker, rank, rank, rank % len(t.peers)}
		if rank >= workers {
			m.Role, m.Index = roleServer, rank-workers
		}
		all = append(all, m)
	}
	return all
}

func (d tensorflow) local(t *task) []tfTask {
	return slices.DeleteFunc(d.layout(t), func(m tfTask) bool { return m.node != t.NodeRank })
}

func (d tensorflow) ranks(t *task) []int {
	return lists.Map(d.local(t), func(m tfTask) int { return m.rank })
}

func (d tensorflow) ports(t *task) map[string]uint32 {
	ports := map[string]uint32{}
	for _, m := range d.local(t) {
		ports[m.String()] = 0
	}
	return ports
}

func (d tensorflow) run(ctx context.Context, t *task) error {
	cluster := map[string][]string{}
	for _, m := range d.layout(t) {
		cluster[m.Role] = append(cluster[m.Role], t.endpoint(m.node, m.String()))
	}
	var workers []process
	for _, m := range d.local(t) {
		config, err := json.Marshal(map[string]any{"cluster": cluster, "task": m, "environment": "cloud"})
		if err != nil {
			return err
		}
		p := t.rankProcess(m.rank, setting("TF_CONFIG", string(config)))
		p.name = fmt.Sprintf("rank %d (%v)", m.rank, m)
		if m.Role == roleWorker {
			workers = append(workers, p)
			continue
		}
		p.env = append(p.env, "CUDA_VISIBLE_DEVICES=")
		if _, err := t.startHelper(ctx, p); err != nil {
			return err
		}
	}
	// TensorFlow takes all the memory of each GPU that it sees.
	for i := range workers {
		workers[i].env = append(workers[i].env,
			setting("CUDA_VISIBLE_DEVICES", strings.Join(share(t.GPUs, i, len(workers)), ",")))
	}
	return t.runWork(ctx, workers...)
}

// share returns the i-th of n parts of the GPUs. If there are too few, several parts get the same one.
func share(gpus []string, i, n int) []string {
	if len(gpus) == 0 {
		return nil
	}
	first := i * len(gpus) / n
	return gpus[first:max((i+1)*len(gpus)/n, first+1)]
}
