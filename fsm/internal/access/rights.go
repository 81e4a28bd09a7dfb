package access

import (
	"cmp"
	"slices"
	"sort"

	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// jobKeys is where agents keep the rounds and ports of the jobs they run.
var jobKeys = keyrange.Scope("muster/jobs/").All()

type rights struct {
	root, agent, nodes bool
	teams              map[string]bool
	read, write        rangeSet
}

func (t *Table) computeRights(u *user) {
	r := rights{root: u.holds(Root), teams: map[string]bool{}}
	for _, role := range u.record.GetRoles() {
		for _, p := range t.roles[role].GetPermissions() {
			r.add(p)
		}
	}
	r.read, r.write = r.read.merged(), r.write.merged()
	u.rights = r
}

func (r *rights) add(p *pb.Permission) {
	keys := halfOpen(keyrange.Scope("").Range(p.GetKey(), p.GetEnd()))
	switch p.GetKind() {
	case pb.Permission_KIND_READ:
		r.read = append(r.read, keys)
	case pb.Permission_KIND_WRITE:
		r.write = append(r.write, keys)
	case pb.Permission_KIND_READWRITE:
		r.read, r.write = append(r.read, keys), append(r.write, keys)
	case pb.Permission_KIND_JOBS:
		r.teams[p.GetTeam()] = true
	case pb.Permission_KIND_AGENT:
		r.agent = true
		r.read, r.write = append(r.read, jobKeys), append(r.write, jobKeys)
	case pb.Permission_KIND_NODES:
		r.nodes = true
	}
}

// rangeSet is a set of keys. Once merged, its ranges are sorted and do not touch.
type rangeSet []keyrange.Range

func halfOpen(r keyrange.Range) keyrange.Range {
	const leastKey = "\x00" // no key is empty
	if r.Single {
		return keyrange.Range{Start: r.Start, End: r.Start + leastKey}
	}
	if r.Start == leastKey {
		r.Start = ""
	}
	return r
}

func (c rangeSet) merged() rangeSet {
	slices.SortFunc(c, func(a, b keyrange.Range) int { return cmp.Compare(a.Start, b.Start) })
	var merged rangeSet
	for _, r := range c {
		switch last := len(merged) - 1; {
		case last < 0 || (merged[last].End != "" && merged[last].End < r.Start):
			merged = append(merged, r)
		case !endsWithin(r, merged[last]):
			merged[last].End = r.End
		}
	}
	return merged
}

func (c rangeSet) contains(r keyrange.Range) bool {
	i := sort.Search(len(c), func(i int) bool { return c[i].Start > r.Start }) - 1
	return i >= 0 && within(r, c[i])
}

func within(r, outer keyrange.Range) bool {
	return outer.Contains(r.Start) && (r.Single || endsWithin(r, outer))
}

func endsWithin(r, outer keyrange.Range) bool {
	return outer.End == "" || (r.End != "" && r.End <= outer.End)
}
