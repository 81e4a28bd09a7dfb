package jobs

import (
	"slices"
	"strings"

	logpb "github.com/muster/muster/proto/muster/log/v1"
)

const (
	// A plan ends once it has this much work, so that key operations wait little
	// behind it. Committing it brings on the next pass.
	planWork = 128
	// refusalWork stands for the cost of finding a refusal's reasons.
	refusalWork = 8
	// maxReservations bounds the jobs for which others are being stopped at one time.
	maxReservations = 256
)

// Plan returns what to start, evict and refuse, or nil if there is nothing to do.
//
// It walks the queue in order. Each job starts if it can. If not, it reserves what
// leaving and evicted jobs will free. Failing that it is blocked. In both cases it
// holds the nodes that suit it against the jobs behind it. Nothing is remembered
// between passes: an eviction shows in the next as a job that is leaving, and the
// same waiting job reserves its GPUs again.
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
	if t.cap == uncapped && p.hopeless[j.shapeKey] && !j.is.impatient && (!j.mayShare || p.unsharable[j.shapeKey]) {
		return // as for most of a long queue
	}
	if seats, shared := p.place(j); seats != nil {
		p.start(j, seats, shared)
		return
	}
	switch {
	case j.is.impatient:
		p.refuse(j)
	case !t.admits(j.shape.total, j.furthest()):
		if t.closedBy == nil && j.shape.total <= t.cap && p.possible(j) {
			t.closedBy = j
		}
	case p.hopeless[j.shapeKey] || j.shape.weightless():
	case p.reserve(j) != nil:
		// A job that pauses between attempts keeps its seats, but must not stall the rest.
		if j.is.startable {
			p.hold(j, false)
		}
	default:
		p.hold(j, true)
		p.hopeless[j.shapeKey] = true
	}
}

// furthest is the last horizon that a job may count on.
func (j *job) furthest() horizon {
	if j.spot() {
		return soon
	}
	return afterEvictions
}

// reach lifts the holds when the walk comes to the spot tier, which may pass
// blocked jobs because they can evict it. Reservations stand.
func (p *pass) reach(j *job) {
	if !j.spot() || p.amongSpot {
		return
	}
	p.amongSpot = true
	for _, r := range p.rooms {
		r.heldBy, r.closed = nil, false
	}
	for _, t := range p.teams {
		t.closedBy, t.held, t.heldFor = nil, 0, nil
		t.evictable = 0 // from here on, no job evicts
	}
	for _, pool := range p.pools {
		pool.open = append(pool.open[:0], pool.all...)
	}
	clear(p.hopeless)
	clear(p.unsharable)
}

// place finds seats that a job can have at once.
func (p *pass) place(j *job) (seats []seat, shared bool) {
	if !j.is.startable || !p.teamOf(j).admits(j.shape.total, now) {
		return nil, false
	}
	switch pool := p.poolOf(j); {
	case j.shape.weightless():
		seats = choose(p.gather(pool.all, j.shape, now), j.shape)
	case !p.hopeless[j.shapeKey]:
		seats = choose(p.gather(pool.openRooms(), j.shape, now), j.shape)
	}
	if seats != nil || !j.mayShare || p.unsharable[j.shapeKey] {
		return seats, false
	}
	seats = choose(p.gatherShared(j), j.shape)
	p.unsharable[j.shapeKey] = seats == nil
	return seats, true
}

// gatherShared offers all of each room that allows sharing, and what is free in the others.
func (p *pass) gatherShared(j *job) []offer {
	p.offers = p.offers[:0]
	for _, r := range p.poolOf(j).all {
		switch {
		case r.Spec.GetAllowSharing() && r.has[idle].covers(j.shape.each) && r.has[vacant].tasks > 0:
			uses := 0
			for _, gpu := range r.leastLoaded(min(r.has[idle].gpus, j.shape.total/max(j.shape.nodes, 1))) {
				uses += gpu.uses
			}
			p.offers = append(p.offers, offer{seat{r, r.has[idle].gpus}, cost{uses, len(r.occupants)}})
		case r.heldBy == nil && r.has[now].covers(j.shape.each):
			p.offers = append(p.offers, offer{seat: seat{r, r.has[now].gpus}})
		}
	}
	return p.offers
}

func (p *pass) start(j *job, seats []seat, shared bool) {
	start, r := &logpb.Plan_Start{Job: j.Serial, Attempt: j.Status.GetAttempt(), Shared: shared}, p.newRunner(j)
	for _, seat := range seats {
		var gpus []uint32
		for _, gpu := range seat.leastLoaded(seat.gpus) {
			gpus = append(gpus, gpu.index)
		}
		slices.Sort(gpus)
		start.Seats = append(start.Seats, &logpb.Plan_Seat{Node: seat.name(), Gpus: gpus})
		r.occupy(seat.room, setOf(gpus))
		seat.measure()
	}
	p.plan.Starts, p.work = append(p.plan.Starts, start), p.work+len(seats)
}

func (p *pass) refuse(j *job) {
	var reasons []string
	for _, reason := range p.shortages(j).GetReasons() {
		reasons = append(reasons, reason.GetMessage())
	}
	refusal := &logpb.Plan_Refusal{Job: j.Serial, Reason: brief("it would not wait: " + strings.Join(reasons, "; "))}
	p.plan.Refusals, p.work = append(p.plan.Refusals, refusal), p.work+refusalWork
}

// reserve promises a job the seats that it can have once others have left,
// evicting those that need not otherwise. It returns nil if there are none.
func (p *pass) reserve(j *job) []seat {
	open := p.poolOf(j).openRooms()
	seats := choose(p.gather(open, j.shape, soon), j.shape)
	if seats == nil && !j.spot() {
		seats = choose(p.gather(open, j.shape, afterEvictions), j.shape)
	}
	if seats == nil {
		return nil
	}
	if p.reservations++; p.reservations > maxReservations {
		// Its turn will come, and what spot jobs began meanwhile would only be evicted.
		for _, r := range open {
			r.reserved, r.reservedFor = r.has[idle], append(r.reservedFor, j)
			r.reserved.tasks = 0
			r.measure()
		}
		return nil
	}
	for _, victim := range p.makeRoom(j, seats) {
		p.plan.Evictions = append(p.plan.Evictions, &logpb.Plan_Eviction{Job: victim.Serial, Attempt: victim.Status.GetAttempt(), ForJob: j.Serial})
		p.work += len(victim.rooms)
	}
	for _, seat := range seats {
		seat.reserved, seat.reservedFor = seat.reserved.plus(j.shape.with(seat.gpus)), append(seat.reservedFor, j)
		seat.measure()
	}
	p.teamOf(j).reserved += j.shape.total
	return seats
}

// makeRoom evicts every spot job from the seats' rooms, and then spares, from the
// front of the queue's order, each that the job can do without.
func (p *pass) makeRoom(j *job, seats []seat) (victims []*runner) {
	needs := map[*room]amount{}
	for _, seat := range seats {
		needs[seat.room] = j.shape.with(seat.gpus)
		for _, o := range seat.occupants {
			if o.evictable() && !seat.has[soon].covers(needs[seat.room]) {
				victims = append(victims, o.runner)
			}
		}
	}
	slices.SortFunc(victims, runnerOrder)
	victims = slices.Compact(victims)
	for _, victim := range victims {
		victim.setGoing(true)
	}
	victims = slices.DeleteFunc(victims, func(victim *runner) bool {
		victim.setGoing(false)
		needed := slices.ContainsFunc(victim.rooms, func(r *room) bool { return !r.has[soon].covers(needs[r]) })
		if needed {
			victim.setGoing(true)
		}
		return !needed
	})

	t := p.teamOf(j)
	if !t.admits(j.shape.total, soon) {
		slices.SortFunc(t.runners, runnerOrder)
	}
	for i := len(t.runners) - 1; !t.admits(j.shape.total, soon); i-- {
		if r := t.runners[i]; r.evictable() && r.gpus > 0 {
			r.setGoing(true)
			victims = append(victims, r)
		}
	}
	return victims
}

func runnerOrder(a, b *runner) int { return queueOrder(a.job, b.job) }

// hold keeps later jobs off the nodes that suit a waiting one. A job that would not
// fit even on idle nodes holds none: it may wait for ever.
func (p *pass) hold(j *job, blocked bool) {
	open := p.poolOf(j).openRooms()
	suits := func(r *room) bool { return r.has[idle].covers(j.shape.each) }
	if !slices.ContainsFunc(open, suits) || (blocked && !p.possible(j)) {
		return
	}
	if t := p.teamOf(j); blocked && j.shape.total > 0 {
		t.held, t.heldFor = t.held+j.shape.total, append(t.heldFor, j)
	}
	for _, r := range open {
		if suits(r) {
			if r.closed = blocked; r.heldBy == nil {
				r.heldBy = j
			}
		}
	}
}
