package web

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// quorumTimeout is how long a page waits for a linearizable read before it falls back on the member's local state.
	quorumTimeout = 1500 * time.Millisecond
	// maxRanges limits the key ranges that are searched for one user.
	maxRanges = 256
)

// caller is the store as seen by one dashboard user.
type caller struct {
	backend.Files
	user, stale string
	// readable is sorted and disjoint. It only tells the views where to look; the store enforces permissions.
	readable []keyrange.Range
	prefix   string
}

// identify finds the caller's user and permissions. It uses a linearizable read if it can, which also brings the member
// up to date for the serializable reads that follow.
func identify(ctx context.Context, store backend.Files, trouble func() string) (*caller, error) {
	self := func() *pb.Request { return auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_Self{Self: true}}) }
	c := &caller{Files: store, stale: trouble()}
	if c.stale == "" {
		quorumCtx, cancel := context.WithTimeout(ctx, quorumTimeout)
		defer cancel()
		resp, err := auth.Do(quorumCtx, store, self())
		if err == nil || backend.HasCode(err, pb.Code_CODE_UNAUTHENTICATED) {
			return c.withIdentity(resp.GetAuth()), err
		}
		c.stale = cmp.Or(trouble(), "the member could not confirm its state with a quorum")
	}
	resp, err := c.Do(ctx, self())
	return c.withIdentity(resp.GetAuth()), err
}

func (c *caller) withIdentity(self *pb.AuthResult) *caller {
	var roles []string
	for _, user := range self.GetUsers() {
		c.user, roles = user.GetName(), user.GetRoles()
	}
	if !self.GetEnabled() || slices.Contains(roles, "root") {
		c.readable = []keyrange.Range{{}}
		return c
	}
	var ranges []keyrange.Range
	for _, role := range self.GetRoles() {
		for _, p := range role.GetPermissions() {
			if kind := p.GetKind(); kind == pb.Permission_KIND_READ || kind == pb.Permission_KIND_READWRITE {
				ranges = append(ranges, keyrange.Scope("").Range(p.GetKey(), p.GetEnd()))
			}
		}
	}
	c.readable = lists.First(merge(ranges), maxRanges)
	return c
}

// merge sorts ranges and joins those that overlap. It converts Single ranges to half-open ones.
func merge(ranges []keyrange.Range) (merged []keyrange.Range) {
	slices.SortFunc(ranges, func(a, b keyrange.Range) int { return cmp.Compare(a.Start, b.Start) })
	for _, r := range ranges {
		switch {
		case r.Single:
			r = keyrange.Range{Start: r.Start, End: r.Start + "\x00"}
		case r.Start == "\x00": // etcd's way to say "from the first key"
			r.Start = ""
		}
		if len(merged) == 0 || !merged[len(merged)-1].Contains(r.Start) {
			merged = append(merged, r)
		} else if last := &merged[len(merged)-1]; last.End != "" && r.Contains(last.End) {
			last.End = r.End
		}
	}
	return merged
}

// Do runs a serializable read, from the member's local state.
func (c *caller) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	req.Serializable = true
	req.Prefix = []byte(keyrange.Join(c.prefix, string(req.GetPrefix())))
	return auth.Do(ctx, c.Files, req)
}

func (c *caller) under(prefix string) *caller {
	below := *c
	below.prefix = prefix
	return &below
}

// within returns the readable parts of a range.
func (c *caller) within(want keyrange.Range) (parts []keyrange.Range) {
	for _, r := range c.readable {
		if r.Start = max(r.Start, want.Start); r.End == "" || (want.End != "" && want.End < r.End) {
			r.End = want.End
		}
		if r.Contains(r.Start) {
			parts = append(parts, r)
		}
	}
	return parts
}

// paths returns the paths at or under below whose keys are all readable by the caller.
func (c *caller) paths(below string) (paths []string) {
	for _, part := range c.within(keyrange.ScopeOf([]byte(below)).All()) {
		path := strings.TrimSuffix(part.Start, "/")
		if all := keyrange.ScopeOf([]byte(path)).All(); slices.Equal(c.within(all), []keyrange.Range{all}) {
			paths = append(paths, path)
		}
	}
	return paths
}
