package client

import (
	"context"
	"iter"

	"github.com/muster/muster/internal/api/ops"
)

// ListOptions select keys to list. The zero value is all below the client's prefix.
type ListOptions struct {
	// Below selects only the keys below this path. They are still named relative to the client's prefix.
	Below string
	// From is the least key to return.
	From string
	// Revision is the one to read at; zero means the latest.
	Revision int64
	// PageSize is how many keys to fetch at a time; zero means 1,000.
	PageSize int
	// KeysOnly leaves the values out.
	KeysOnly bool
}

// Page is a run of keys in order.
type Page struct {
	KVs []KeyValue
	// Revision is the one that the page shows. A watch from the next misses nothing.
	Revision int64
	// Next fetches the following page at the same revision; nil after the last.
	Next *ListOptions
}

// ListPage reads one page of keys. It fails with ErrCompacted if history no
// longer reaches back to opts.Revision.
func (c *Client) ListPage(ctx context.Context, opts ListOptions) (Page, error) {
	query := ops.Page{
		Path:     []byte(opts.Below),
		From:     []byte(opts.From),
		Size:     int64(opts.PageSize),
		Revision: opts.Revision,
		KeysOnly: opts.KeysOnly,
	}
	resp, err := c.Do(ctx, query.Request())
	if err != nil {
		return Page{}, err
	}
	next := query.Next(resp)
	page := Page{KVs: convertAll(ops.First(resp).GetKvs(), keyValueOf), Revision: next.Revision}
	if len(next.From) > 0 {
		opts.From, opts.Revision = string(next.From), next.Revision
		page.Next = &opts
	}
	return page, nil
}

// List yields keys in order, all as of one revision, fetching pages as they are
// needed. An error is the last thing that it yields.
func (c *Client) List(ctx context.Context, opts ListOptions) iter.Seq2[KeyValue, error] {
	return func(yield func(KeyValue, error) bool) {
		for next := &opts; next != nil; {
			page, err := c.ListPage(ctx, *next)
			if err != nil {
				yield(KeyValue{}, err)
				return
			}
			for _, kv := range page.KVs {
				if !yield(kv, nil) {
					return
				}
			}
			next = page.Next
		}
	}
}
