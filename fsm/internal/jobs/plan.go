package jobs

import (
	"slices"
	"strings"

	logpb "github.com/muster/muster/proto/muster/log/v1"
)

const (
	// A plan ends once it has this much work, so that it delays key operations only briefly. Committing it triggers the
	// next pass.
	planWork = 128
	// refusalWork is the cost of finding the reasons for a refusal.
	refusalWork = 8
	// maxReservations limits the jobs for which other jobs are being stopped at one time.
	maxReservations = 256
)

// Plan returns what to start, evict and refuse, or nil if there is nothing to do.
//
// It walks the queue in order. Each job starts if it can. If not, it reserves what leaving and evicted jobs will free.
// Failing that, it is blocked. In both cases it holds the nodes that suit it, so that later jobs cannot take them.
// Passes share no state: in the next pass an evicted job appears as leaving, and the same waiting job reserves its GPUs
// again.
func (v *View) Plan() *logpb.Plan {
	if v.queue.Len() == 0 {
		return nil
	}
	p := newPass(v)
	for j := range v.queue.Scan {
		if p.consider(j); p.work >= planWork {
			break
		}
	}
	if p.work == 0 {
		return nil
	}
	return p.plan
}

func (p *pass) consider(j *job) {
	p.reach(j)
	t := p.teamOf(j)
	if t.cap == uncapped && p.blockedShapes[j.shapeKey] && !j.is.failFast && (!j.mayShare || p.unsharable[j.shapeKey]) {
		return // the common case in a long queue
	}
	if placements, shared := p.place(j); placements != nil {
		p.start(j, placements, shared)
		return
	}
	switch {
	case j.is.failFast:
		p.refuse(j)
	case !t.admits(j.shape.total, j.furthest()):
		if t.closedBy == nil && j.shape.total <= t.cap && p.possible(j) {
			t.closedBy = j
		}
	case p.blockedShapes[j.shapeKey] || j.shape.needsNothing():
	case p.reserve(j) != nil:
		// A job in back-off keeps its reservation, but must not hold up the rest of the queue.
		if j.is.startable {
			p.hold(j, false)
		}
	default:
		p.hold(j, true)
		p.blockedShapes[j.shapeKey] = true
	}
}

// furthest returns the last horizon whose capacity a job may count on.
func (j *job) furthest() horizon {
	if j.spot() {
		return soon
	}
	return afterEvictions
}

// reach lifts the holds when the walk reaches the spot tier. Spot jobs may overtake blocked jobs, because those can
// evict them. Reservations stay in force.
func (p *pass) reach(j *job) {
	if !j.spot() || p.amongSpot {
		return
	}
	p.amongSpot = true
	for _, r := range p.planNodes {
		r.heldBy, r.closed = nil, false
	}
	for _, t := range p.teams {
		t.closedBy, t.held, t.heldFor = nil, 0, nil
		t.evictable = 0 // from here on, no job evicts
	}
	for _, pool := range p.pools {
		pool.open = append(pool.open[:0], pool.all...)
	}
	clear(p.blockedShapes)
	clear(p.unsharable)
}

// place finds placements that a job can have immediately.
func (p *pass) place(j *job) (placements []placement, shared bool) {
	if !j.is.startable || !p.teamOf(j).admits(j.shape.total, now) {
		return nil, false
	}
	switch pool := p.poolOf(j); {
	case j.shape.needsNothing():
		placements = choose(p.gather(pool.all, j.shape, now), j.shape)
	case !p.blockedShapes[j.shapeKey]:
		placements = choose(p.gather(pool.openNodes(), j.shape, now), j.shape)
	}
	if placements != nil || !j.mayShare || p.unsharable[j.shapeKey] {
		return placements, false
	}
	placements = choose(p.gatherShared(j), j.shape)
	p.unsharable[j.shapeKey] = placements == nil
	return placements, true
}

// gatherShared offers the whole of each node that allows sharing, and the free part of the others.
func (p *pass) gatherShared(j *job) []offer {
	p.offers = p.offers[:0]
	for _, r := range p.poolOf(j).all {
		switch {
		case r.Spec.GetAllowSharing() && r.has[idle].covers(j.shape.each) && r.has[vacant].tasks > 0:
			uses := 0
			for _, gpu := range r.leastLoaded(min(r.has[idle].gpus, j.shape.total/max(j.shape.nodes, 1))) {
				uses += gpu.uses
			}
			p.offers = append(p.offers, offer{placement{r, r.has[idle].gpus}, cost{uses, len(r.occupants)}})
		case r.heldBy == nil && r.has[now].covers(j.shape.each):
			p.offers = append(p.offers, offer{placement: placement{r, r.has[now].gpus}})
		}
	}
	return p.offers
}

func (p *pass) start(j *job, placements []placement, shared bool) {
	start := &logpb.Plan_Start{Job: j.Serial, Attempt: j.Status.GetAttempt(), Shared: shared}
	r := p.newPlacedJob(j)
	for _, placement := range placements {
		var gpus []uint32
		for _, gpu := range placement.leastLoaded(placement.gpus) {
			gpus = append(gpus, gpu.index)
		}
		slices.Sort(gpus)
		start.Seats = append(start.Seats, &logpb.Plan_Seat{Node: placement.name(), Gpus: gpus})
		r.occupy(placement.planNode, setOf(gpus))
		placement.measure()
	}
	p.plan.Starts = append(p.plan.Starts, start)
	p.work += len(placements)
}

func (p *pass) refuse(j *job) {
	var reasons []string
	for _, reason := range p.shortages(j).GetReasons() {
		reasons = append(reasons, reason.GetMessage())
	}
	refusal := &logpb.Plan_Refusal{
		Job: j.Serial, Reason: truncateReason("it would not wait: " + strings.Join(reasons, "; ")),
	}
	p.plan.Refusals = append(p.plan.Refusals, refusal)
	p.work += refusalWork
}

// reserve reserves the placements that a job can have once other jobs have left, and evicts jobs where necessary. It
// returns nil if there are none.
func (p *pass) reserve(j *job) []placement {
	open := p.poolOf(j).openNodes()
	placements := choose(p.gather(open, j.shape, soon), j.shape)
	if placements == nil && !j.spot() {
		placements = choose(p.gather(open, j.shape, afterEvictions), j.shape)
	}
	if placements == nil {
		return nil
	}
	if p.reservations++; p.reservations > maxReservations {
		// Block the nodes until this job can reserve them, since spot jobs that started meanwhile would only be
		// evicted.
		for _, r := range open {
			r.reserved = r.has[idle]
			r.reservedFor = append(r.reservedFor, j)
			r.reserved.tasks = 0
			r.measure()
		}
		return nil
	}
	for _, victim := range p.makeRoom(j, placements) {
		p.plan.Evictions = append(p.plan.Evictions, &logpb.Plan_Eviction{
			Job: victim.Serial, Attempt: victim.Status.GetAttempt(), ForJob: j.Serial,
		})
		p.work += len(victim.planNodes)
	}
	for _, placement := range placements {
		placement.reserved = placement.reserved.plus(j.shape.with(placement.gpus))
		placement.reservedFor = append(placement.reservedFor, j)
		placement.measure()
	}
	p.teamOf(j).reserved += j.shape.total
	return placements
}

// makeRoom chooses the jobs to evict. It first marks every spot job on the chosen nodes, and then spares, in queue
// order, each one that the job can do without.
func (p *pass) makeRoom(j *job, placements []placement) (victims []*placedJob) {
	needs := map[*planNode]resources{}
	for _, placement := range placements {
		needs[placement.planNode] = j.shape.with(placement.gpus)
		for _, o := range placement.occupants {
			if o.evictable() && !placement.has[soon].covers(needs[placement.planNode]) {
				victims = append(victims, o.placedJob)
			}
		}
	}
	slices.SortFunc(victims, placedJobOrder)
	victims = slices.Compact(victims)
	for _, victim := range victims {
		victim.setReleasing(true)
	}
	victims = slices.DeleteFunc(victims, func(victim *placedJob) bool {
		victim.setReleasing(false)
		needed := slices.ContainsFunc(victim.planNodes, func(r *planNode) bool { return !r.has[soon].covers(needs[r]) })
		if needed {
			victim.setReleasing(true)
		}
		return !needed
	})

	t := p.teamOf(j)
	if !t.admits(j.shape.total, soon) {
		slices.SortFunc(t.placedJobs, placedJobOrder)
	}
	for i := len(t.placedJobs) - 1; !t.admits(j.shape.total, soon); i-- {
		if r := t.placedJobs[i]; r.evictable() && r.gpus > 0 {
			r.setReleasing(true)
			victims = append(victims, r)
		}
	}
	return victims
}

func placedJobOrder(a, b *placedJob) int { return queueOrder(a.job, b.job) }

// hold keeps later jobs off the nodes that suit a waiting job. A job that would not fit even on idle nodes holds none,
// because it may wait forever.
func (p *pass) hold(j *job, blocked bool) {
	open := p.poolOf(j).openNodes()
	suits := func(r *planNode) bool { return r.has[idle].covers(j.shape.each) }
	if !slices.ContainsFunc(open, suits) || (blocked && !p.possible(j)) {
		return
	}
	if t := p.teamOf(j); blocked && j.shape.total > 0 {
		t.held += j.shape.total
		t.heldFor = append(t.heldFor, j)
	}
	for _, r := range open {
		if suits(r) {
			if r.closed = blocked; r.heldBy == nil {
				r.heldBy = j
			}
		}
	}
}
