package web

import (
	"cmp"
	"context"
	"encoding/hex"
	"net/url"
	"sort"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	keysPerPage = 50
	// maxKeyBytes keeps a key short enough for a URL.
	maxKeyBytes = 2 << 10
	// A key's own page shows at most this much of its value.
	maxValueText   = 64 << 10
	maxValueBinary = 4 << 10
)

type keyList struct {
	Entries []keyEntry `json:"entries"`
	// Total counts the keys that begin with the prefix, at any depth.
	Total int64 `json:"total"`
	// Next is where the next page begins, if there is one.
	Next string `json:"next,omitempty"`
}

// keyEntry is a key or, if Below is set, a folder: all the keys that share a prefix ending in a slash.
type keyEntry struct {
	Key string `json:"key"`
	// Long is set if Key is truncated.
	Long     bool   `json:"long,omitempty"`
	Below    int64  `json:"below,omitempty"`
	Value    string `json:"value"`
	Bytes    int    `json:"bytes"`
	Binary   bool   `json:"binary"`
	Version  int64  `json:"version"`
	Created  int64  `json:"created"`
	Modified int64  `json:"modified"`
	Lease    *lease `json:"lease"`
}

type lease struct {
	// ID is text, since JavaScript would round it.
	ID          string `json:"id"`
	TTLMs       int64  `json:"ttl_ms"`
	RemainingMs int64  `json:"remaining_ms"`
}

func keysView(ctx context.Context, c *caller, query url.Values) (any, error) {
	prefix, badPrefix := unescape(query, "prefix")
	from, badFrom := unescape(query, "from")
	if err := cmp.Or(badPrefix, badFrom); err != nil {
		return nil, err
	}
	list := keyList{Entries: []keyEntry{}}
	rest := keyrange.Scope(prefix).All()
	var err error
	if list.Total, err = c.count(ctx, rest); err != nil {
		return nil, err
	}
	for rest.Start = max(rest.Start, from); ; {
		kvs, err := c.firstKeys(ctx, rest)
		if err != nil || len(kvs) == 0 {
			return list, err
		}
		for _, kv := range kvs {
			key := string(kv.GetKey())
			if key < rest.Start { // in the folder just listed
				continue
			}
			if len(list.Entries) == keysPerPage {
				list.Next = escape(shortestFrom(rest.Start, key))
				return list, nil
			}
			var entry keyEntry
			if slash := strings.IndexByte(key[len(prefix):], '/'); slash >= 0 {
				folder := keyrange.Scope(key[:len(prefix)+slash+1]).All()
				entry = entryFor(folder.Start)
				rest.Start = folder.End
				entry.Below, err = c.count(ctx, folder)
			} else {
				rest.Start = key + "\x00"
				entry, err = c.describe(ctx, kv)
			}
			if err != nil {
				return nil, err
			}
			list.Entries = append(list.Entries, entry)
		}
	}
}

func entryFor(key string) keyEntry {
	return keyEntry{Key: escape(clip(key, maxKeyBytes)), Long: len(key) > maxKeyBytes}
}

// shortestFrom returns the shortest prefix of key that is >= least. key must be >= least.
func shortestFrom(least, key string) string {
	return key[:sort.Search(len(key), func(n int) bool { return key[:n] >= least })]
}

func (c *caller) read(ctx context.Context, keys keyrange.Range, op *pb.RangeOp) (*pb.OpResult, error) {
	op.Key, op.End = []byte(keys.Start), []byte(cmp.Or(keys.End, keyrange.ToEnd))
	resp, err := c.Do(ctx, ops.Batch(ops.Range(op)))
	return ops.First(resp), err
}

func (c *caller) count(ctx context.Context, keys keyrange.Range) (total int64, _ error) {
	for _, part := range c.within(keys) {
		result, err := c.read(ctx, part, &pb.RangeOp{CountOnly: true})
		if err != nil {
			return 0, err
		}
		total += result.GetCount()
	}
	return total, nil
}

// firstKeys returns a batch of the first keys in a range that the caller can read.
func (c *caller) firstKeys(ctx context.Context, keys keyrange.Range) ([]*pb.KeyValue, error) {
	for _, part := range c.within(keys) {
		result, err := c.read(ctx, part, &pb.RangeOp{Limit: keysPerPage + 1})
		if err != nil || len(result.GetKvs()) > 0 {
			return result.GetKvs(), err
		}
	}
	return nil, nil
}

// describe returns a key's entry, with a truncated value.
func (c *caller) describe(ctx context.Context, kv *pb.KeyValue) (keyEntry, error) {
	start := string(lists.First(kv.GetValue(), maxTextBytes+1))
	entry := entryFor(string(kv.GetKey()))
	entry.Value, entry.Bytes, entry.Binary = cell(start), len(kv.GetValue()), isBinary(head(start, maxTextBytes))
	entry.Version, entry.Created, entry.Modified = kv.GetVersion(), kv.GetCreateRevision(), kv.GetModRevision()
	if kv.GetLease() == 0 {
		return entry, nil
	}
	resp, err := c.Do(ctx, &pb.Request{Body: &pb.Request_LeaseGet{LeaseGet: &pb.LeaseGet{Id: kv.GetLease()}}})
	if backend.HasCode(err, pb.Code_CODE_LEASE_NOT_FOUND) { // it ended just now
		err = nil
	}
	entry.Lease = &lease{
		strconv.FormatInt(kv.GetLease(), 10), resp.GetLease().GetTtlMs(), resp.GetLease().GetRemainingMs(),
	}
	return entry, err
}

func isBinary(value string) bool { return !utf8.ValidString(value) || strings.Contains(value, "\x00") }

type keyDetail struct {
	keyEntry
	// Shown is how many of the value's bytes are in Value, which is a hex dump if they are binary.
	Shown int `json:"shown"`
}

func keyView(ctx context.Context, c *caller, query url.Values) (any, error) {
	key, err := unescape(query, "key")
	if err != nil {
		return nil, err
	}
	resp, err := c.Do(ctx, ops.Batch(ops.Get([]byte(key))))
	if err != nil {
		return nil, err
	}
	kv := ops.Found(ops.First(resp))
	if kv == nil {
		return nil, ops.NotFound([]byte(key))
	}
	entry, err := c.describe(ctx, kv)
	value := head(string(lists.First(kv.GetValue(), maxValueText+1)), maxValueText)
	if entry.Value, entry.Binary = value, isBinary(value); entry.Binary {
		value = value[:min(len(value), maxValueBinary)]
		entry.Value = hex.Dump([]byte(value))
	}
	return keyDetail{entry, len(value)}, err
}
