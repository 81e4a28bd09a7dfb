package jobs

import (
	"cmp"
	"math"
	"slices"
)

// room is a usable node as one pass of the planner sees it.
type room struct {
	*node
	occupants []occupant
	// reserved is promised to the jobs in reservedFor, which start once others have left.
	reserved    amount
	reservedFor []*job
	// heldBy is the first waiting job that the node suits: no later job starts here.
	// closed says that such a job is blocked, so none may reserve here either.
	heldBy *job
	closed bool

	// has is what the node can offer at each horizon.
	has [horizons]amount
	// These are made when they are first needed. victims is in the order of eviction.
	byLoad  []gpuLoad
	victims []occupant
}

// horizon says which occupants to think of as gone.
type horizon int

const (
	// vacant is what nobody is using.
	vacant horizon = iota
	// now is that, less what the reservations will need of it.
	now
	// soon adds what leaving jobs hold, and is net of reservations.
	soon
	// afterEvictions adds what spot jobs hold.
	afterEvictions
	// idle is the whole node.
	idle
	horizons
)

// runner is a job that holds resources.
type runner struct {
	*job
	team  *team
	rooms []*room
	gpus  int
	// going is set if the job is leaving, or this pass evicts it.
	going bool
}

func (r *runner) evictable() bool { return r.is.evictable && !r.going }

type occupant struct {
	*runner
	on gpuSet
}

// measure must follow every change to the occupants or reservations.
func (r *room) measure() {
	var all, staying, firm usage
	r.byLoad, r.victims = nil, nil
	for _, o := range r.occupants {
		all.add(o.shape.each, o.on)
		if !o.going {
			staying.add(o.shape.each, o.on)
		}
		if !o.going && !o.evictable() {
			firm.add(o.shape.each, o.on)
		}
	}
	size := r.size()
	r.has[idle] = size
	r.has[afterEvictions] = size.minus(firm.amount).minus(r.reserved)
	r.has[soon] = size.minus(staying.amount).minus(r.reserved)
	r.has[vacant] = size.minus(all.amount)
	r.has[now] = r.has[vacant].atMost(r.has[soon])
}

type gpuLoad struct {
	index uint32
	uses  int
}

// leastLoaded returns the n GPUs that fewest tasks use.
func (r *room) leastLoaded(n int) []gpuLoad {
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

// evictionCost is that of making room for need: the highest priority among the
// victims, then the GPUs of their whole gangs, then the age of the last.
func (r *room) evictionCost(need amount) cost {
	if r.victims == nil {
		r.victims = slices.DeleteFunc(slices.Clone(r.occupants), func(o occupant) bool { return !o.evictable() })
		slices.SortFunc(r.victims, func(a, b occupant) int { return runnerOrder(b.runner, a.runner) })
	}
	has, stopped := r.has[soon], 0
	c := cost{math.MinInt, has.gpus}
	for _, o := range r.victims {
		if has.covers(need) {
			break
		}
		has, stopped = has.plus(o.shape.with(o.on.len())), stopped+o.gpus
		c = cost{-o.class, stopped, -int(o.Serial)}
	}
	return c
}

// seat is a part of a gang: so many GPUs in one room.
type seat struct {
	*room
	gpus int
}

// offer is what a room could give a job.
type offer struct {
	seat
	cost cost
}

// cost ranks offers, the lowest first. Later elements break ties.
type cost [3]int

func cheaper(a, b offer) int { return slices.Compare(a.cost[:], b.cost[:]) }

// offerAt is best fit: the cheapest room is that which the job leaves with the fewest GPUs.
func (r *room) offerAt(at horizon, s shape) offer {
	o := offer{seat: seat{r, r.has[at].gpus}, cost: cost{r.has[at].gpus}}
	switch {
	case at == afterEvictions && s.nodes == 0:
		o.cost = r.evictionCost(s.with(min(o.gpus, s.total)))
	case at == afterEvictions:
		o.cost = r.evictionCost(s.each)
	case s.total == 0:
		// It cannot break up GPUs, so it goes where it has the least company.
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
func choose(offers []offer, s shape) []seat {
	if !enough(offers, s) {
		return nil
	}
	if s.nodes == 1 {
		return []seat{{slices.MinFunc(offers, cheaper).room, s.each.gpus}}
	}
	var seats []seat
	if s.nodes > 0 {
		slices.SortStableFunc(offers, cheaper)
		for _, o := range offers[:s.nodes] {
			seats = append(seats, seat{o.room, s.each.gpus})
		}
		return seats
	}
	// The fewest nodes: the largest offers first, and the cheapest that can take the remainder.
	slices.SortStableFunc(offers, func(a, b offer) int { return cmp.Or(cmp.Compare(b.gpus, a.gpus), cheaper(a, b)) })
	left := s.total
	for ; offers[0].gpus < left; offers = offers[1:] {
		seats, left = append(seats, offers[0].seat), left-offers[0].gpus
	}
	last := slices.MinFunc(slices.DeleteFunc(offers, func(o offer) bool { return o.gpus < left }), cheaper)
	return append(seats, seat{last.room, left})
}
