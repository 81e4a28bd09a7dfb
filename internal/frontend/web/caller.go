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
	// quorumPatience is how long a page waits to be current, before it settles for the member's own state.
	quorumPatience = 1500 * time.Millisecond
	// maxRanges bounds the ranges of keys that one user's pages look through.
	maxRanges = 256
)

// caller is the store as one visitor may read it.
type caller struct {
	backend.Files
	user, stale string
	// readable is in order, and its ranges are apart. It only says where to look: the store decides what is allowed.
	readable []keyrange.Range
	prefix   string
}

// identify asks who the caller is. That read goes by the quorum if it can, which
// makes the member current for those that follow.
func identify(ctx context.Context, store backend.Files, trouble func() string) (*caller, error) {
	self := func() *pb.Request { return auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_Self{Self: true}}) }
	c := &caller{Files: store, stale: trouble()}
	if c.stale == "" {
		brief, cancel := context.WithTimeout(ctx, quorumPatience)
		defer cancel()
		resp, err := auth.Do(brief, store, self())
		if err == nil || backend.HasCode(err, pb.Code_CODE_UNAUTHENTICATED) {
			return c.being(resp.GetAuth()), err
		}
		c.stale = cmp.Or(trouble(), "the member could not confirm its state with a quorum")
	}
	resp, err := c.Do(ctx, self())
	return c.being(resp.GetAuth()), err
}

func (c *caller) being(self *pb.AuthResult) *caller {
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

// merge sorts ranges, and joins those that overlap. None of its own is Single.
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

// Do reads the member's own state.
func (c *caller) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	req.Serializable, req.Prefix = true, []byte(keyrange.Join(c.prefix, string(req.GetPrefix())))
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

// paths returns the paths at or below one that the caller can read whole.
func (c *caller) paths(below string) (paths []string) {
	for _, part := range c.within(keyrange.ScopeOf([]byte(below)).All()) {
		path := strings.TrimSuffix(part.Start, "/")
		if all := keyrange.ScopeOf([]byte(path)).All(); slices.Equal(c.within(all), []keyrange.Range{all}) {
			paths = append(paths, path)
		}
	}
	return paths
}
