package jobs

import (
	"cmp"
	"fmt"
	"slices"

	pb "github.com/muster/muster/proto/muster/v1"
)

const maxObstacles = 100

type explanation struct {
	*pb.JobExplanation
	named map[uint64]bool
}

func newExplanation(j *job) *explanation {
	return &explanation{&pb.JobExplanation{State: j.state()}, map[uint64]bool{j.Serial: true}}
}

func (e *explanation) say(kind pb.JobExplanation_Reason_Kind, format string, args ...any) {
	e.Reasons = append(e.Reasons, &pb.JobExplanation_Reason{Kind: kind, Message: fmt.Sprintf(format, args...)})
}

func (e *explanation) blame(j *job, gpus int) {
	if e.named[j.Serial] {
		return
	}
	e.named[j.Serial] = true
	if e.InTheWayTotal++; len(e.InTheWay) < maxObstacles {
		e.InTheWay = append(e.InTheWay, &pb.JobExplanation_Obstacle{
			Id: j.id(), State: j.state(), Tier: j.Spec.GetTier(), Team: j.team(), Gpus: uint32(gpus),
		})
	}
}

// explain runs the planner up to the job, so it reports the reasons that the planner really has.
func (v *View) explain(j *job) *pb.JobExplanation {
	if j.state() != queued || !j.is.inQueue {
		e := newExplanation(j)
		if j.state() != queued && !j.Status.GetSaving() {
			e.say(pb.JobExplanation_Reason_KIND_STATE, "%s", j.progress())
		}
		v.explainWork(e, j)
		return e.JobExplanation
	}
	p, position := newPass(v), uint32(1)
	for ahead := range v.queue.Scan {
		if ahead == j {
			break
		}
		if position++; !ahead.is.failFast {
			p.consider(ahead)
		}
	}
	p.reach(j)
	e := newExplanation(j)
	if placements, _ := p.place(j); placements != nil {
		e.say(pb.JobExplanation_Reason_KIND_STATE, "nothing is in its way: it is about to be placed")
	} else {
		e = p.shortages(j)
		p.explainReservation(e, j)
	}
	e.Position = position
	return e.JobExplanation
}

// progress describes a job that is not queued.
func (j *job) progress() string {
	switch j.state() {
	case starting:
		return "it is placed, and has yet to start on " + joinNames(j.nodesBefore(taskRunning))
	case running:
		return "it is running"
	case stopping:
		return fmt.Sprintf("it is stopping (%s), and will be %s once its processes are gone from %s",
			cmp.Or(j.Status.GetReason(), "its work is done"), j.Status.GetNext().Word(),
			joinNames(j.nodesBefore(taskExited)))
	case succeeded:
		return "it has succeeded"
	}
	return fmt.Sprintf("it has ended (%s): %s", j.state().Word(), j.Status.GetReason())
}

// shortages explains why a job cannot be placed at this point in the pass.
func (p *pass) shortages(j *job) *explanation {
	e := newExplanation(j)
	if j.backingOff() {
		const tenth = 100
		e.say(pb.JobExplanation_Reason_KIND_BACKOFF, "restart %d is due in %s; attempt %d ended: %s",
			j.Status.GetRestarts(), seconds((j.Status.GetDeadlineMs()-p.now+tenth-1)/tenth*tenth),
			j.Status.GetAttempt(), j.Status.GetReason())
	}
	p.explainCap(e, j)
	suitable := slices.DeleteFunc(slices.Clone(p.poolOf(j).all), func(r *planNode) bool {
		return !r.has[idle].covers(j.shape.each)
	})
	if !enough(p.gather(suitable, j.shape, now), j.shape) {
		explainHolds(e, j, suitable)
		if !enough(p.gather(suitable, j.shape, vacant), j.shape) {
			explainResources(e, j.shape, suitable)
		}
		p.explainNodes(e, j)
	}
	return e
}

func (p *pass) explainCap(e *explanation, j *job) {
	const kind = pb.JobExplanation_Reason_KIND_TEAM_CAP
	t, gpus := p.teamOf(j), j.shape.total
	if t.admits(gpus, now) {
		return
	}
	if t.closedBy != nil {
		e.say(kind, "job %s is ahead of it for the cap of team %s", t.closedBy.id(), j.team())
		e.blame(t.closedBy, t.closedBy.shape.total)
	}
	switch {
	case gpus > t.cap:
		e.say(kind, "it asks for %s, and the cap of team %s is now %d", count(gpus, "GPU"), j.team(), t.cap)
	case t.inUse+gpus > t.cap:
		e.say(kind, "team %s is using %d of its cap of %s, and it asks for %d",
			j.team(), t.inUse, count(t.cap, "GPU"), gpus)
		for _, r := range t.placedJobs {
			if r.gpus > 0 {
				e.blame(r.job, r.gpus)
			}
		}
	case t.closedBy == nil:
		e.say(kind, "jobs ahead of it are promised %s of the cap of team %s", count(t.reserved+t.held, "GPU"), j.team())
		for _, holder := range t.heldFor {
			e.blame(holder, holder.shape.total)
		}
	}
}

func explainHolds(e *explanation, j *job, suitable []*planNode) {
	var holders []*job
	held := 0
	for _, r := range suitable {
		before := len(holders)
		if holders = append(holders, r.reservedFor...); r.heldBy != nil {
			holders = append(holders, r.heldBy)
		}
		if len(holders) > before {
			held++
		}
	}
	slices.SortFunc(holders, queueOrder)
	holders = slices.Compact(holders)
	for _, holder := range holders {
		e.blame(holder, holder.shape.total)
	}
	if held > 0 {
		e.say(pb.JobExplanation_Reason_KIND_HELD,
			"capacity on %d of the %s that would suit it is held for %s, ahead of it in the queue",
			held, count(len(suitable), "node"), j.describeOthers(holders))
	}
}

// explainResources reports what is lacking on the nodes that come closest to fitting the job.
func explainResources(e *explanation, s shape, suitable []*planNode) {
	lack := func(r *planNode) resources { return s.each.minus(r.has[vacant]) }
	slices.SortStableFunc(suitable, func(a, b *planNode) int {
		x, y := lack(a), lack(b)
		return cmp.Or(cmp.Compare(x.gpus, y.gpus), cmp.Compare(x.cpus, y.cpus), cmp.Compare(x.memory, y.memory),
			cmp.Compare(x.tasks, y.tasks))
	})
	nearest := suitable
	if s.nodes > 0 {
		nearest = suitable[:min(s.nodes, len(suitable))]
	}
	var lacking resources
	found := 0
	for _, r := range nearest {
		lacking = lacking.plus(lack(r))
		if s.nodes > 0 {
			found += min(r.has[vacant].gpus, s.each.gpus)
		} else {
			found += r.has[vacant].gpus
		}
		for _, o := range r.occupants {
			short := lack(r)
			if max(short.cpus, short.memory) > 0 || short.tasks > 0 || o.on != 0 && (short.gpus > 0 || s.nodes == 0) {
				e.blame(o.job, o.gpus)
			}
		}
	}
	e.GpuShortfall = uint32(max(s.total-found, 0))
	var short []string
	if e.GpuShortfall > 0 {
		short = append(short, count(int(e.GpuShortfall), "GPU"))
	}
	if lacking.cpus > 0 {
		short = append(short, count(int(lacking.cpus), "CPU"))
	}
	if lacking.memory > 0 {
		short = append(short, bytesText(lacking.memory)+" of memory")
	}
	if lacking.tasks > 0 {
		short = append(short, fmt.Sprintf("a place among the %d jobs that a node can run", maxTasksOnNode))
	}
	if len(short) > 0 {
		e.say(pb.JobExplanation_Reason_KIND_RESOURCES, "it asks for %s, and is short of %s", s, joinNames(short))
	}
}

func (p *pass) explainNodes(e *explanation, j *job) {
	const kind = pb.JobExplanation_Reason_KIND_NODES
	var lost, draining, outdated []string
	for name, n := range p.nodes.Scan {
		switch {
		case !n.hasLabelsOf(j) || !n.size().covers(j.shape.each):
		case !n.matches(j):
			outdated = append(outdated, name)
		case n.usable():
		case n.lost():
			lost = append(lost, name)
		default:
			draining = append(draining, name)
		}
	}
	if !p.possible(j) {
		e.say(kind, "too few nodes are up to give it %s even when idle, so none is held for it", j.shape)
	}
	if len(outdated) > 0 {
		e.say(kind, "it has checkpoints, which the agent on %s is too old to restore; upgrade it", joinNames(outdated))
	}
	if len(lost) > 0 {
		e.say(kind, "%s that would suit it: %s", count(len(lost), "lost node"), joinNames(lost))
	}
	if len(draining) > 0 {
		e.say(kind, "%s that would suit it: %s", count(len(draining), "draining node"), joinNames(draining))
	}
}

func (p *pass) explainReservation(e *explanation, j *job) {
	t := p.teamOf(j)
	if !t.admits(j.shape.total, j.furthest()) {
		return
	}
	var waitsFor []*placedJob
	placements := p.reserve(j)
	for _, placement := range placements {
		for _, o := range placement.occupants {
			if !placement.has[vacant].covers(j.shape.with(placement.gpus)) {
				waitsFor = append(waitsFor, o.placedJob)
			}
		}
	}
	if placements != nil && t.inUse+j.shape.total > t.cap {
		waitsFor = append(waitsFor, t.placedJobs...)
	}
	slices.SortFunc(waitsFor, placedJobOrder)
	var releasing []*job
	for _, r := range slices.Compact(waitsFor) {
		if r.releasing {
			releasing = append(releasing, r.job)
			e.blame(r.job, r.gpus)
		}
	}
	if len(releasing) > 0 {
		e.say(pb.JobExplanation_Reason_KIND_EVICTING, "room is reserved for it, and waits for %s to stop",
			j.describeOthers(releasing))
	}
}
