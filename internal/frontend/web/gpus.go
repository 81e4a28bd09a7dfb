package web

import (
	"cmp"
	"context"
	"net/url"
	"slices"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	nodesPerPage = 96
	jobsPerPage  = 20
	maxTeams     = 100
)

var (
	tierOrder     = []pb.Tier{pb.Tier_TIER_PREMIUM, pb.Tier_TIER_STANDARD, pb.Tier_TIER_BASIC, pb.Tier_TIER_SPOT}
	priorityOrder = []pb.Priority{pb.Priority_PRIORITY_HIGH, pb.Priority_PRIORITY_MEDIUM, pb.Priority_PRIORITY_LOW}
)

type fleet struct {
	// GPUs are counted as used, free, draining or lost, and NodeStates as up, draining or lost.
	GPUs       map[string]uint32 `json:"gpus"`
	NodeStates map[string]int    `json:"node_states"`
	Nodes      page[gpuNode]     `json:"nodes"`
	Teams      []*pb.Team        `json:"teams"`
	Queued     page[jobOutline]  `json:"queued"`
	Placed     page[jobOutline]  `json:"placed"`
	Ended      page[jobOutline]  `json:"ended"`
}

type gpuNode struct {
	Name   string `json:"name"`
	State  string `json:"state"`
	Reason string `json:"reason"`
	Model  string `json:"model"`
	Free   uint32 `json:"free"`
	// Holders has, for each GPU, the job that holds it, if the caller may see that job.
	Holders []string `json:"holders"`
}

func gpusView(ctx context.Context, c *caller, query url.Values) (any, error) {
	nodes, err := c.Do(ctx, ops.ListNodes())
	if err != nil {
		return nil, err
	}
	teams, err := c.Do(ctx, ops.ListTeams())
	if err != nil {
		return nil, err
	}
	queued, placed, ended, err := c.jobs(ctx)
	if err != nil {
		return nil, err
	}
	f := fleet{
		GPUs: map[string]uint32{}, NodeStates: map[string]int{},
		Teams:  append([]*pb.Team{}, lists.First(teams.GetJobs().GetTeams(), maxTeams)...),
		Placed: convertPage(pageOf(placed, query, "placed", jobsPerPage), outlineJob),
		Ended:  convertPage(pageOf(ended, query, "ended", jobsPerPage/2), outlineJob),
		Queued: convertPage(pageOf(queued, query, "queued", jobsPerPage), outlineJob),
		Nodes:  convertPage(pageOf(nodes.GetJobs().GetNodes(), query, "nodes", nodesPerPage), showNode),
	}
	// Show only the teams whose jobs the user may see.
	if auth.Check(ctx, c, auth.Nodes) != nil {
		f.Teams = slices.DeleteFunc(f.Teams, func(team *pb.Team) bool {
			return auth.Check(ctx, c, auth.Jobs(team.GetName())) != nil
		})
	}
	for _, use := range nodes.GetJobs().GetNodes() {
		state, gpus := use.GetNode().Word(), use.GetNode().GetSpec().GetGpus()
		f.NodeStates[state]++
		switch state {
		case "lost":
			f.GPUs[state] += gpus
			continue
		case "up":
			state = "free"
		}
		f.GPUs[state] += use.GetFreeGpus()
		f.GPUs["used"] += gpus - use.GetFreeGpus()
	}
	markHolders(f.Nodes.Items, placed)
	for i := range f.Queued.Items {
		if err := c.explain(ctx, &f.Queued.Items[i]); err != nil {
			return nil, err
		}
	}
	slices.SortStableFunc(f.Queued.Items, func(a, b jobOutline) int { return cmp.Compare(a.Position, b.Position) })
	return f, nil
}

// jobs returns the jobs that the caller may see. The cluster limits their number, and they are not copied.
func (c *caller) jobs(ctx context.Context) (queued, placed, ended []*pb.Job, _ error) {
	for after, more := uint64(0), true; more; more = after != 0 {
		resp, err := c.Do(ctx, ops.ListJobs(&pb.ListJobs{AfterSerial: after}))
		if err != nil {
			return nil, nil, nil, err
		}
		after = resp.GetJobs().GetJobs().GetNext()
		for _, job := range resp.GetJobs().GetJobs().GetJobs() {
			switch state := job.GetStatus().GetState(); {
			case state == pb.JobState_JOB_STATE_QUEUED:
				queued = append(queued, job)
			case state.Final():
				ended = append(ended, job)
			default:
				placed = append(placed, job)
			}
		}
	}
	slices.SortStableFunc(queued, func(a, b *pb.Job) int {
		x, y := a.GetSpec(), b.GetSpec()
		return cmp.Or(slices.Index(tierOrder, x.GetTier())-slices.Index(tierOrder, y.GetTier()),
			slices.Index(priorityOrder, x.GetPriority())-slices.Index(priorityOrder, y.GetPriority()))
	})
	slices.SortStableFunc(ended, func(a, b *pb.Job) int {
		return cmp.Compare(b.GetStatus().GetEndedUnixMs(), a.GetStatus().GetEndedUnixMs())
	})
	return queued, placed, ended, nil
}

func showNode(use *pb.NodeUse) gpuNode {
	node := use.GetNode()
	return gpuNode{
		Name: node.GetSpec().GetName(), State: node.Word(), Reason: clip(node.GetDrainReason(), maxTextBytes),
		Model: clip(node.GetSpec().GetGpuModel(), maxTextBytes), Free: use.GetFreeGpus(),
		Holders: make([]string, node.GetSpec().GetGpus()),
	}
}

func markHolders(nodes []gpuNode, placed []*pb.Job) {
	holders := map[string][]string{}
	for _, node := range nodes {
		holders[node.Name] = node.Holders
	}
	for _, job := range placed {
		for _, task := range job.GetTasks() {
			for _, gpu := range task.GetGpus() {
				slots := holders[task.GetNode()]
				if int(gpu) < len(slots) && task.GetStatus().GetState() < pb.TaskState_TASK_STATE_EXITED {
					slots[gpu] = cmp.Or(slots[gpu], job.GetSpec().GetId())
				}
			}
		}
	}
}
