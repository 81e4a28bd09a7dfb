package trial

import (
	"context"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/fvbommel/sortorder"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// List names the trials that have keys, present or lost. below is empty, USER, USER/EXPERIMENT or a whole name.
func List(ctx context.Context, store backend.Backend, below string) ([]Name, error) {
	names, _, err := Search(ctx, store, below, math.MaxInt)
	return names, err
}

// Search is like List, but gives up after reading about budget keys, and reports whether the list is complete.
func Search(ctx context.Context, store backend.Backend, below string, budget int) (_ []Name, whole bool, _ error) {
	found := map[Name]bool{}
	note := func(key string) {
		name, ok := trialOfKey(key)
		if ok && strings.HasPrefix(string(name)+"/", string(keyrange.ScopeOf([]byte(below)))) {
			found[name] = true
		}
	}
	whole = true
	for _, path := range []string{registryRoot, below} {
		// Read each page at the latest revision: a busy store may compact, and the names need not be consistent.
		for page := (ops.Page{Path: []byte(path), KeysOnly: true}); whole; whole = budget > 0 {
			resp, err := store.Do(ctx, page.Request())
			if path != below && denied(err) {
				break
			} else if err != nil {
				return nil, false, err
			}
			kvs := ops.First(resp).GetKvs()
			for _, kv := range kvs {
				note(string(kv.GetKey()))
			}
			if page.From = page.Next(resp).From; len(page.From) == 0 {
				break
			}
			budget -= len(kvs)
			// Skip the rest of the section, whose keys belong to the same trial.
			segments := strings.SplitAfterN(string(page.From), "/", nameSegments+2)
			if len(segments) == nameSegments+2 {
				page.From = keyrange.End([]byte(strings.Join(segments[:nameSegments+1], "")))
			}
		}
	}
	// Read lost keys last, so that a key that expires during the search is still found.
	resp, err := store.Do(ctx, ops.Batch(ops.LostBelow([]byte(below))))
	for _, lost := range ops.First(resp).GetLost() {
		note(string(lost.GetKv().GetKey()))
	}
	natural := func(a, b Name) int { return sortorder.NaturalCompare(string(a), string(b)) }
	return slices.SortedFunc(maps.Keys(found), natural), whole, err
}

// denied reports a permission error. One is expected for the older layout's registry, which is outside a team's prefix.
func denied(err error) bool { return pb.AsError(err).GetCode() == pb.Code_CODE_PERMISSION_DENIED }

// Read describes a trial, or fails with CODE_NOT_FOUND.
func Read(ctx context.Context, store backend.Backend, name Name) (*Trial, error) {
	root := string(name) + "/"
	steps := []*pb.Op{ops.Get(name.registryKey()), countBelow(name), ops.LostBelow([]byte(name))}
	for _, section := range sections {
		key, end := ops.Below([]byte(root + section))
		steps = append(steps, ops.Get([]byte(root+section)), ops.Range(&pb.RangeOp{Key: key, End: end}))
	}
	resp, err := store.Do(ctx, ops.Batch(steps...))
	if denied(err) {
		steps[0] = countBelow(name) // a placeholder, whose result has no key
		resp, err = store.Do(ctx, ops.Batch(steps...))
	}
	if err != nil {
		return nil, err
	}
	results := resp.GetTxn().GetResults()
	registered, count, lost := ops.Found(results[0]), results[1].GetCount(), results[2].GetLost()
	if registered == nil && count == 0 && len(lost) == 0 {
		return nil, notFound(name)
	}

	entryOf := func(kv *pb.KeyValue, liveness Liveness) Entry {
		return Entry{
			Name: string(kv.GetKey()[len(root):]), Value: string(kv.GetValue()), Liveness: liveness,
			revision: kv.GetModRevision(),
		}
	}
	var entries []Entry
	for _, gone := range lost {
		entry := entryOf(gone.GetKv(), Lost)
		entry.LostAt, entry.revision = time.UnixMilli(gone.GetUnixMs()).UTC(), gone.GetRevision()
		entries = append(entries, entry)
	}
	for _, result := range results[3:] {
		for _, kv := range result.GetKvs() {
			liveness := Unleased
			if kv.GetLease() != 0 {
				liveness = Live
			}
			entries = append(entries, entryOf(kv, liveness))
		}
	}
	t := &Trial{Name: name, Revision: resp.GetRevision(), Registered: string(registered.GetValue()), OtherKeys: count}
	t.fill(entries)
	return t, nil
}

// Clear deletes a trial's keys and forgets its lost ones, in one revision. It
// returns how many keys there were, and how many of those had a lease.
func Clear(ctx context.Context, c *client.Client, name Name) (deleted, leased int64, err error) {
	key, end := ops.Below([]byte(name))
	resp, err := c.Do(ctx, ops.Batch(
		ops.LostBelow([]byte(name)), ops.Range(&pb.RangeOp{Key: key, End: end, KeysOnly: true}),
		ops.DeleteBelow([]byte(name)), ops.Delete([]byte(name)), ops.Delete(name.registryKey()),
	))
	if err != nil {
		return 0, 0, err
	}
	results := resp.GetTxn().GetResults()
	for _, kv := range results[1].GetKvs() {
		if kv.GetLease() != 0 {
			leased++
		}
	}
	for _, result := range results[2:] {
		deleted += result.GetCount()
	}
	if deleted == 0 && len(results[0].GetLost()) == 0 {
		return 0, 0, notFound(name)
	}
	return deleted, leased, nil
}

func countBelow(name Name) *pb.Op {
	key, end := ops.Below([]byte(name))
	return ops.Range(&pb.RangeOp{Key: key, End: end, CountOnly: true})
}

func notFound(name Name) error {
	return pb.Errorf(pb.Code_CODE_NOT_FOUND, "there is no trial %.256q; 'muster trial list' lists the trials", name)
}
