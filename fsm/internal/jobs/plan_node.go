package jobs

import (
	"cmp"
	"math"
	"slices"
)

// planNode is a usable node as one pass of the planner sees it.
type planNode struct {
	*node
	occupants []occupant
	// reserved is promised to the jobs in reservedFor, which start once other jobs have left.
	reserved    resources
	reservedFor []*job
	// heldBy is the first waiting job that the node suits; no later job may start here. closed is set if such a job is
	// blocked, so that no later job may reserve here either.
	heldBy *job
	closed bool

	// has is what the node can offer at each horizon.
	has [horizons]resources
	// These are computed on first use. victims is in eviction order.
	byLoad  []gpuLoad
	victims []occupant
}

// A horizon says which of a node's occupants to treat as gone.
type horizon int

const (
	// vacant is the capacity that nobody is using.
	vacant horizon = iota
	// now is vacant, minus what the reservations will need of it.
	now
	// soon adds what leaving jobs hold, minus the reservations.
	soon
	// afterEvictions adds what spot jobs hold.
	afterEvictions
	// idle is the whole node.
	idle
	horizons
)

// placedJob is a job that holds resources.
type placedJob struct {
	*job
	team      *team
	planNodes []*planNode
	gpus      int
	// releasing is set if the job is leaving, or this pass evicts it.
	releasing bool
}

func (r *placedJob) evictable() bool { return r.is.evictable && !r.releasing }

type occupant struct {
	*placedJob
	on gpuSet
}

// measure recomputes has. It must be called after every change to the occupants or reservations.
func (r *planNode) measure() {
	var all, staying, unevictable usage
	r.byLoad, r.victims = nil, nil
	for _, o := range r.occupants {
		all.add(o.shape.each, o.on)
		if !o.releasing {
			staying.add(o.shape.each, o.on)
		}
		if !o.releasing && !o.evictable() {
			unevictable.add(o.shape.each, o.on)
		}
	}
	size := r.size()
	r.has[idle] = size
	r.has[afterEvictions] = size.minus(unevictable.resources).minus(r.reserved)
	r.has[soon] = size.minus(staying.resources).minus(r.reserved)
	r.has[vacant] = size.minus(all.resources)
	r.has[now] = r.has[vacant].atMost(r.has[soon])
}

type gpuLoad struct {
	index uint32
	uses  int
}

// leastLoaded returns the n GPUs that fewest tasks use.
func (r *planNode) leastLoaded(n int) []gpuLoad {
	if r.byLoad == nil {
		r.byLoad = make([]gpuLoad, r.has[idle].gpus)
		for gpu := range r.byLoad {
			r.byLoad[gpu].index = uint32(gpu)
			for _, o := range r.occupants {
				r.byLoad[gpu].uses += int(o.on >> gpu & 1)
			}
		}
		slices.SortStableFunc(r.byLoad, func(a, b gpuLoad) int { return cmp.Compare(a.uses, b.uses) })
	}
	return r.byLoad[:n]
}

// evictionCost ranks the evictions that would free need: by the highest priority among the victims, then by the GPUs of
// their whole gangs, then by the age of the last victim.
func (r *planNode) evictionCost(need resources) cost {
	if r.victims == nil {
		r.victims = slices.DeleteFunc(slices.Clone(r.occupants), func(o occupant) bool { return !o.evictable() })
		slices.SortFunc(r.victims, func(a, b occupant) int { return placedJobOrder(b.placedJob, a.placedJob) })
	}
	has, stopped := r.has[soon], 0
	c := cost{math.MinInt, has.gpus}
	for _, o := range r.victims {
		if has.covers(need) {
			break
		}
		has = has.plus(o.shape.with(o.on.len()))
		stopped += o.gpus
		c = cost{-o.class, stopped, -int(o.Serial)}
	}
	return c
}

// placement is one part of a gang: a number of GPUs on one node.
type placement struct {
	*planNode
	gpus int
}

// offer is what a node could give a job.
type offer struct {
	placement
	cost cost
}

// cost ranks offers, the lowest first. Later elements break ties.
type cost [3]int

func cheaper(a, b offer) int { return slices.Compare(a.cost[:], b.cost[:]) }

// offerAt implements best fit: the cheapest node is the one that the job would leave with the fewest free GPUs.
func (r *planNode) offerAt(at horizon, s shape) offer {
	o := offer{placement: placement{r, r.has[at].gpus}, cost: cost{r.has[at].gpus}}
	switch {
	case at == afterEvictions && s.nodes == 0:
		o.cost = r.evictionCost(s.with(min(o.gpus, s.total)))
	case at == afterEvictions:
		o.cost = r.evictionCost(s.each)
	case s.total == 0:
		// A job without GPUs cannot fragment them, so it goes to the node with the fewest tasks.
		o.cost = cost{-r.has[at].tasks}
	}
	return o
}

func enough(offers []offer, s shape) bool {
	gpus := 0
	for _, o := range offers {
		gpus += o.gpus
	}
	return len(offers) >= s.nodes && gpus >= s.total
}

// choose picks a whole gang from the offers, which it reorders, or returns nil.
func choose(offers []offer, s shape) []placement {
	if !enough(offers, s) {
		return nil
	}
	if s.nodes == 1 {
		return []placement{{slices.MinFunc(offers, cheaper).planNode, s.each.gpus}}
	}
	var placements []placement
	if s.nodes > 0 {
		slices.SortStableFunc(offers, cheaper)
		for _, o := range offers[:s.nodes] {
			placements = append(placements, placement{o.planNode, s.each.gpus})
		}
		return placements
	}
	// Use the fewest nodes: take the largest offers first, and then the cheapest that fits the remainder.
	slices.SortStableFunc(offers, func(a, b offer) int { return cmp.Or(cmp.Compare(b.gpus, a.gpus), cheaper(a, b)) })
	left := s.total
	for ; offers[0].gpus < left; offers = offers[1:] {
		placements, left = append(placements, offers[0].placement), left-offers[0].gpus
	}
	last := slices.MinFunc(slices.DeleteFunc(offers, func(o offer) bool { return o.gpus < left }), cheaper)
	return append(placements, placement{last.planNode, left})
}
