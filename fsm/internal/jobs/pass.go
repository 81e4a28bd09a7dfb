package jobs

import (
	"math"
	"slices"
	"unique"

	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// pass is the planner's working copy of the cluster during one walk of the queue.
type pass struct {
	*View
	plan *logpb.Plan
	// work is the plan's cost for Apply, in tasks.
	work         int
	reservations int
	// amongSpot is set once the walk has reached the spot tier.
	amongSpot bool

	planNodes []*planNode
	byLabel   map[label][]*planNode
	pools     map[selector]*pool
	teams     map[unique.Handle[string]]*team
	// blockedShapes has the shapes of jobs that could neither start nor reserve. Later jobs of the same shape would
	// fail too, so they are skipped and a long queue is cheap. unsharable is the same for placement on shared nodes.
	blockedShapes, unsharable map[unique.Handle[shape]]bool
	offers                    []offer
}

// pool is the set of nodes that have a job's labels.
type pool struct {
	all []*planNode
	// open has the nodes that are not closed, and may have some that were closed since openNodes last ran.
	open []*planNode
}

func (p *pool) openNodes() []*planNode {
	p.open = slices.DeleteFunc(p.open, func(r *planNode) bool { return r.closed })
	return p.open
}

const uncapped = math.MaxInt

type team struct {
	cap        int
	placedJobs []*placedJob
	// Of the GPUs in use, releasing will soon be free and evictable could be freed.
	inUse, releasing, evictable, reserved int
	// held is the GPUs of the waiting jobs that hold nodes. Without it, later jobs could use up the cap on other nodes,
	// and so make those jobs lose their holds again and again.
	held    int
	heldFor []*job
	// closedBy is the first job that the cap blocks. Later jobs wait behind it.
	closedBy *job
}

// admits reports whether the cap allows that many more GPUs at a horizon.
func (t *team) admits(gpus int, at horizon) bool {
	used := t.inUse - t.releasing + t.reserved
	unevictable := used - t.evictable + t.held
	switch at {
	case now:
		used = max(used, t.inUse)
	case afterEvictions:
		used = unevictable
	}
	return gpus == 0 || (t.closedBy == nil && max(used, unevictable)+gpus <= t.cap)
}

func newPass(v *View) *pass {
	p := &pass{
		View: v, plan: &logpb.Plan{}, pools: map[selector]*pool{}, teams: map[unique.Handle[string]]*team{},
		blockedShapes: map[unique.Handle[shape]]bool{}, unsharable: map[unique.Handle[shape]]bool{},
	}
	gangs, planNodes := map[uint64]*placedJob{}, make([]planNode, 0, v.nodes.Len())
	for _, n := range v.nodes.Scan {
		planNodes = append(planNodes, planNode{node: n, occupants: make([]occupant, 0, len(n.allocs))})
		r := &planNodes[len(planNodes)-1]
		for _, alloc := range n.allocs {
			placedJob := gangs[alloc.job]
			if placedJob == nil {
				if placedJob = p.newPlacedJob(v.job(alloc.job)); placedJob.shape.nodes != 1 {
					gangs[alloc.job] = placedJob
				}
			}
			placedJob.occupy(r, alloc.gpus)
		}
		if n.usable() {
			p.planNodes = append(p.planNodes, r)
		}
	}
	for _, r := range p.planNodes {
		r.measure()
	}
	return p
}

func (p *pass) newPlacedJob(j *job) *placedJob {
	r := &placedJob{job: j, team: p.teamOf(j), releasing: j.is.leaving}
	r.team.placedJobs = append(r.team.placedJobs, r)
	return r
}

func (r *placedJob) occupy(planNode *planNode, gpus gpuSet) {
	planNode.occupants = append(planNode.occupants, occupant{r, gpus})
	r.planNodes = append(r.planNodes, planNode)
	r.gpus += gpus.len()
	t := r.team
	if t.inUse += gpus.len(); r.releasing {
		t.releasing += gpus.len()
	} else if r.evictable() {
		t.evictable += gpus.len()
	}
}

// setReleasing marks an evictable job as evicted, or undoes that.
func (r *placedJob) setReleasing(releasing bool) {
	t, gpus := r.team, r.gpus
	if r.releasing = releasing; !releasing {
		gpus = -gpus
	}
	t.releasing += gpus
	t.evictable -= gpus
	for _, planNode := range r.planNodes {
		planNode.measure()
	}
}

func (p *pass) teamOf(j *job) *team {
	t := p.teams[j.teamKey]
	if t == nil {
		t = &team{cap: uncapped}
		if limit, capped := p.caps.Get(j.team()); capped {
			t.cap = limit
		}
		p.teams[j.teamKey] = t
	}
	return t
}

func (p *pass) poolOf(j *job) *pool {
	if found := p.pools[j.shape.selector]; found != nil {
		return found
	}
	// Start from the label with the fewest nodes. Every such list is sorted by name, so the result is the same.
	candidates := p.planNodes
	for _, l := range j.labels {
		if labelled := p.labelled(l); len(labelled) < len(candidates) {
			candidates = labelled
		}
	}
	all := slices.DeleteFunc(slices.Clone(candidates), func(r *planNode) bool { return !r.matches(j) })
	p.pools[j.shape.selector] = &pool{all: all, open: slices.Clone(all)}
	return p.pools[j.shape.selector]
}

func (p *pass) labelled(l label) []*planNode {
	if p.byLabel == nil {
		p.byLabel = map[label][]*planNode{}
		for _, r := range p.planNodes {
			for _, has := range r.labels {
				p.byLabel[has] = append(p.byLabel[has], r)
			}
		}
	}
	return p.byLabel[l]
}

// gather returns the offers of some nodes at a horizon. They are valid until the next call.
func (p *pass) gather(planNodes []*planNode, s shape, at horizon) []offer {
	heedsHolds := at == now && !s.needsNothing()
	p.offers = p.offers[:0]
	for _, r := range planNodes {
		if r.has[at].covers(s.each) && (!heedsHolds || r.heldBy == nil) {
			p.offers = append(p.offers, r.offerAt(at, s))
		}
	}
	return p.offers
}

// possible reports whether the job would fit if the usable nodes were idle.
func (p *pass) possible(j *job) bool {
	return enough(p.gather(p.poolOf(j).all, j.shape, idle), j.shape)
}
