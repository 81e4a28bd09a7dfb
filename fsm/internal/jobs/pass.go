package jobs

import (
	"math"
	"slices"
	"unique"

	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// pass is the planner's scratch copy of the cluster, as it walks the queue.
type pass struct {
	*View
	plan *logpb.Plan
	// work is what the plan will cost Apply, in tasks.
	work         int
	reservations int
	// amongSpot is set once the walk has reached the spot tier.
	amongSpot bool

	rooms   []*room
	byLabel map[label][]*room
	pools   map[selector]*pool
	teams   map[unique.Handle[string]]*team
	// hopeless has the shapes of jobs that could neither start nor reserve. Later
	// ones would fare no better, so a long queue costs little. unsharable is the same for sharing.
	hopeless, unsharable map[unique.Handle[shape]]bool
	offers               []offer
}

// pool is the rooms that have a job's labels.
type pool struct {
	all []*room
	// open is those that are not closed, and some that have closed since it was last read.
	open []*room
}

func (p *pool) openRooms() []*room {
	p.open = slices.DeleteFunc(p.open, func(r *room) bool { return r.closed })
	return p.open
}

const uncapped = math.MaxInt

type team struct {
	cap     int
	runners []*runner
	// Of the GPUs in use, going are soon free and evictable could be.
	inUse, going, evictable, reserved int
	// held is for the jobs that hold nodes. Without it, later jobs could use up the
	// cap elsewhere, and so cost them their holds again and again.
	held    int
	heldFor []*job
	// closedBy is the first job that the cap blocks. Later ones wait behind it.
	closedBy *job
}

// admits reports whether the cap allows so many more GPUs at a horizon.
func (t *team) admits(gpus int, at horizon) bool {
	used := t.inUse - t.going + t.reserved
	firm := used - t.evictable + t.held
	switch at {
	case now:
		used = max(used, t.inUse)
	case afterEvictions:
		used = firm
	}
	return gpus == 0 || (t.closedBy == nil && max(used, firm)+gpus <= t.cap)
}

func newPass(v *View) *pass {
	p := &pass{
		View: v, plan: &logpb.Plan{}, pools: map[selector]*pool{}, teams: map[unique.Handle[string]]*team{},
		hopeless: map[unique.Handle[shape]]bool{}, unsharable: map[unique.Handle[shape]]bool{},
	}
	gangs, rooms := map[uint64]*runner{}, make([]room, 0, v.nodes.Len())
	for _, n := range v.nodes.Scan {
		rooms = append(rooms, room{node: n, occupants: make([]occupant, 0, len(n.tenants))})
		r := &rooms[len(rooms)-1]
		for _, tenant := range n.tenants {
			runner := gangs[tenant.job]
			if runner == nil {
				if runner = p.newRunner(v.job(tenant.job)); runner.shape.nodes != 1 {
					gangs[tenant.job] = runner
				}
			}
			runner.occupy(r, tenant.gpus)
		}
		if n.usable() {
			p.rooms = append(p.rooms, r)
		}
	}
	for _, r := range p.rooms {
		r.measure()
	}
	return p
}

func (p *pass) newRunner(j *job) *runner {
	r := &runner{job: j, team: p.teamOf(j), going: j.is.leaving}
	r.team.runners = append(r.team.runners, r)
	return r
}

func (r *runner) occupy(room *room, gpus gpuSet) {
	room.occupants = append(room.occupants, occupant{r, gpus})
	r.rooms, r.gpus = append(r.rooms, room), r.gpus+gpus.len()
	t := r.team
	if t.inUse += gpus.len(); r.going {
		t.going += gpus.len()
	} else if r.evictable() {
		t.evictable += gpus.len()
	}
}

// setGoing marks an evictable job as evicted, or takes that back.
func (r *runner) setGoing(going bool) {
	t, gpus := r.team, r.gpus
	if r.going = going; !going {
		gpus = -gpus
	}
	t.going, t.evictable = t.going+gpus, t.evictable-gpus
	for _, room := range r.rooms {
		room.measure()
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
	// Any label's rooms will do to start from, and all are in the order of their names.
	candidates := p.rooms
	for _, l := range j.labels {
		if labelled := p.labelled(l); len(labelled) < len(candidates) {
			candidates = labelled
		}
	}
	all := slices.DeleteFunc(slices.Clone(candidates), func(r *room) bool { return !r.matches(j) })
	p.pools[j.shape.selector] = &pool{all: all, open: slices.Clone(all)}
	return p.pools[j.shape.selector]
}

func (p *pass) labelled(l label) []*room {
	if p.byLabel == nil {
		p.byLabel = map[label][]*room{}
		for _, r := range p.rooms {
			for _, has := range r.labels {
				p.byLabel[has] = append(p.byLabel[has], r)
			}
		}
	}
	return p.byLabel[l]
}

// gather returns the offers of some rooms at a horizon. They last until the next call.
func (p *pass) gather(rooms []*room, s shape, at horizon) []offer {
	heedsHolds := at == now && !s.weightless()
	p.offers = p.offers[:0]
	for _, r := range rooms {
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
