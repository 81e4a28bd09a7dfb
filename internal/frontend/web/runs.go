package web

import (
	"context"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/launch/runview"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	maxRuns     = 10_000
	runsPerPage = 50
	// maxRunNodes also limits the number of waits that are read.
	maxRunNodes    = 1 << 16
	maxBlockedKeys = 20
	maxNamedHosts  = 6
)

// runStates is the sort order of the list: runs that may need attention come first.
var runStates = []string{"forming", "ending", "running", "failed", "abandoned", "succeeded"}

type runList struct {
	Runs page[runview.Run] `json:"runs"`
	// Unlisted counts the runs beyond maxRuns.
	Unlisted int `json:"unlisted"`
}

func runsView(ctx context.Context, c *caller, query url.Values) (any, error) {
	below, err := unescape(query, "prefix")
	if err != nil {
		return nil, err
	}
	var runs []runview.Run
	unlisted := 0
	for _, prefix := range c.paths(strings.TrimSuffix(below, "/")) {
		found, total, err := runsAt(ctx, c, prefix)
		if err != nil {
			return nil, err
		}
		found = lists.First(found, maxRuns-len(runs))
		runs = append(runs, found...)
		unlisted += total - len(found)
	}
	slices.SortStableFunc(runs, func(a, b runview.Run) int {
		return slices.Index(runStates, a.State) - slices.Index(runStates, b.State)
	})
	return runList{convertPage(pageOf(runs, query, "skip", runsPerPage), escapeRun), unlisted}, nil
}

// runsAt returns the runs whose keys are under a path, with their full prefixes.
func runsAt(ctx context.Context, c *caller, prefix string) ([]runview.Run, int, error) {
	runs, total, err := runview.List(ctx, c.under(prefix), maxRuns)
	for i := range runs {
		runs[i].Prefix = keyrange.Join(prefix, runs[i].Prefix)
	}
	// The path may itself be a run's prefix and id.
	parent, segment := path.Split(prefix)
	parent = strings.TrimSuffix(parent, "/")
	if id, bad := url.PathUnescape(segment); bad == nil && id != "" && keyrange.Segment(id) == segment {
		if own, missing := runview.Show(ctx, c.under(parent), id, 1); missing == nil {
			own.Prefix = parent
			runs, total = append(runs, own.Run), total+1
		}
	}
	return runs, total, err
}

func escapeRun(r runview.Run) runview.Run {
	r.Prefix, r.Namespace = escape(r.Prefix), escape(r.Namespace)
	return r
}

type runDetail struct {
	runview.Run
	Awaited string `json:"awaited"`
	// Seats are the cells of the node grid. Bench has the first few nodes that are not in the grid.
	Seats      []seat           `json:"seats"`
	Bench      []runview.Node   `json:"bench"`
	BenchTotal int              `json:"bench_total"`
	Blocked    []blockedKey     `json:"blocked"`
	BlockedOn  int              `json:"blocked_on"`
	History    []runview.Ending `json:"history"`
}

type blockedKey struct {
	Key       string   `json:"key"`
	BlockedMs int64    `json:"blocked_ms"`
	Waits     int      `json:"waits"`
	Hosts     []string `json:"hosts"`
	HostCount int      `json:"host_count"`
}

func runView(ctx context.Context, c *caller, query url.Values) (any, error) {
	prefix, err := unescape(query, "prefix")
	if err != nil {
		return nil, err
	}
	if !query.Has("id") {
		return nil, pb.Errorf(pb.Code_CODE_INVALID, "no run is named")
	}
	run, err := runview.Show(ctx, c.under(prefix), query.Get("id"), maxRunNodes)
	if err != nil {
		return nil, err
	}
	seats, bench := layOutGrid(run)
	run.Prefix = prefix
	if run.Namespace != "" {
		run.Namespace = keyrange.Join(prefix, run.Namespace)
	}
	slices.Reverse(run.History)
	return runDetail{
		Run: escapeRun(run.Run), Awaited: run.Awaited, Seats: seats,
		Bench: append([]runview.Node{}, lists.First(bench, runsPerPage)...), BenchTotal: len(bench),
		Blocked: lists.Map(lists.First(run.Blocked, maxBlockedKeys), summarizeBlocked), BlockedOn: len(run.Blocked),
		History: run.History,
	}, nil
}

func summarizeBlocked(b runview.Blocked) blockedKey {
	key := blockedKey{
		Key: cell(b.Key), HostCount: len(b.Hosts),
		Hosts: lists.Map(lists.First(b.Hosts, maxNamedHosts), func(w runview.Waiter) string { return w.Host }),
	}
	for _, host := range b.Hosts {
		key.Waits += host.Waits
		key.BlockedMs = max(key.BlockedMs, host.BlockedMs)
	}
	return key
}

// seat is a node's cell in the grid. Its ranks follow those of the previous seat.
type seat struct {
	// Host is empty for a node that has never been seen.
	Host string `json:"host,omitempty"`
	// State is joined, blocked, finished, awaited or lost.
	State    string `json:"state"`
	Ranks    uint32 `json:"ranks"`
	SilentMs int64  `json:"silent_ms,omitempty"`
	Waits    int    `json:"waits,omitempty"`
}

// layOutGrid lays out the running round or, while a round is forming, the smallest round that could start.
func layOutGrid(run runview.Detail) (seats []seat, bench []runview.Node) {
	waits := map[string]int{}
	for _, key := range run.Blocked {
		for _, waiter := range key.Hosts {
			waits[waiter.Host] += waiter.Waits
		}
	}
	forming := run.State == "forming"
	ranks := uint32(1)
	seats = []seat{}
	for _, n := range run.Nodes {
		if n.NodeRank == nil && (!forming || n.Role == "sitting_out") {
			bench = append(bench, n)
			continue
		}
		// Nodes are sorted by rank, so a gap in the claimed ranks is a missing node.
		ranks = n.Ranks
		for forming && n.ClaimedRank != nil && len(seats) < min(int(*n.ClaimedRank), maxRunNodes) {
			seats = append(seats, seat{State: "awaited", Ranks: ranks})
		}
		// Several nodes may share a host. Assign the host's waits to them in order.
		own := min(waits[n.Host], int(n.Ranks))
		waits[n.Host] -= own
		seats = append(seats, seat{clip(n.Host, 64), stateOf(n, own), n.Ranks, n.SilentMs, own})
	}
	for forming && len(seats) < min(int(run.MinNodes), maxRunNodes) {
		seats = append(seats, seat{State: "awaited", Ranks: ranks})
	}
	return seats, bench
}

func stateOf(n runview.Node, waits int) string {
	switch {
	case n.Role == "finished":
		return "finished"
	case n.Lost:
		return "lost"
	case n.Role == "away":
		return "awaited"
	case waits > 0:
		return "blocked"
	}
	return "joined"
}
