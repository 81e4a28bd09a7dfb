package client

import (
	"bytes"
	"context"
	"maps"
	"slices"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

// KeyValue is one version of a key.
type KeyValue struct {
	// Key is relative to the client's prefix. It may hold any bytes.
	Key   string
	Value []byte
	// CreateRevision is the store's revision when the key last came into being.
	CreateRevision int64
	// ModRevision is the store's revision when the key was last written.
	ModRevision int64
	// Version counts the writes since CreateRevision, from 1.
	Version int64
	// Lease is the lease that the key ends with; zero for none.
	Lease LeaseID
}

// Exists is false for the KeyValue that stands for a missing or deleted key.
func (kv KeyValue) Exists() bool { return kv.Version > 0 }

func keyValueOf(kv *pb.KeyValue) KeyValue {
	return KeyValue{
		Key:            string(kv.GetKey()),
		Value:          kv.GetValue(),
		CreateRevision: kv.GetCreateRevision(),
		ModRevision:    kv.GetModRevision(),
		Version:        kv.GetVersion(),
		Lease:          LeaseID(kv.GetLease()),
	}
}

// A SetOption changes how a key is written.
type SetOption func(*setOptions)

type setOptions struct{ lease LeaseID }

// WithLease makes the key end with a lease. A write without it frees the key of its lease.
func WithLease(lease LeaseID) SetOption { return func(o *setOptions) { o.lease = lease } }

func chosenLease(opts []SetOption) int64 {
	var chosen setOptions
	for _, opt := range opts {
		opt(&chosen)
	}
	return int64(chosen.lease)
}

// Set writes a key. Like every typed method it copies value, so the caller may reuse it.
func (c *Client) Set(ctx context.Context, key string, value []byte, opts ...SetOption) error {
	_, err := c.doOp(ctx, OpSet(key, value, opts...).op)
	return err
}

// MultiSet writes several keys in one revision.
func (c *Client) MultiSet(ctx context.Context, values map[string][]byte, opts ...SetOption) error {
	puts := convertAll(slices.Sorted(maps.Keys(values)), func(key string) *pb.Op {
		return OpSet(key, values[key], opts...).op
	})
	_, err := c.Do(ctx, ops.Batch(puts...))
	return err
}

// Get reads a key, or fails at once with ErrKeyNotFound. WaitGet waits for it instead.
func (c *Client) Get(ctx context.Context, key string) (KeyValue, error) {
	result, err := c.doOp(ctx, ops.Get([]byte(key)))
	if err == nil && ops.Found(result) == nil {
		err = ops.NotFound([]byte(key))
	}
	return keyValueOf(ops.Found(result)), err
}

// MultiGet reads several keys at one revision, and returns them in the order
// given. A missing key has its Key and nothing else; see KeyValue.Exists.
func (c *Client) MultiGet(ctx context.Context, keys ...string) ([]KeyValue, error) {
	return c.readEach(ctx, keys, ops.Get)
}

// Missing returns those of keys that do not exist, which is what to report when Wait gives up.
func (c *Client) Missing(ctx context.Context, keys ...string) ([]string, error) {
	kvs, err := c.readEach(ctx, keys, ops.Stat)
	if err != nil {
		return nil, err
	}
	return convertAll(slices.DeleteFunc(kvs, KeyValue.Exists), func(kv KeyValue) string { return kv.Key }), nil
}

func (c *Client) readEach(ctx context.Context, keys []string, read func([]byte) *pb.Op) ([]KeyValue, error) {
	resp, err := c.Do(ctx, ops.Batch(convertAll(keyBytes(keys), read)...))
	if err != nil {
		return nil, err
	}
	kvs := make([]KeyValue, len(keys))
	for i, result := range resp.GetTxn().GetResults() {
		kvs[i] = keyValueOf(ops.Found(result))
		kvs[i].Key = keys[i]
	}
	return kvs, nil
}

// Wait returns once each key has been seen to exist, or ctx ends. A key counts
// from the moment it is seen, even if it is deleted before the others arrive.
func (c *Client) Wait(ctx context.Context, keys ...string) error {
	_, err := c.Do(ctx, ops.Wait(&pb.Wait{Keys: keyBytes(keys)}))
	return err
}

// WaitGet reads a key, waiting until it exists or ctx ends.
func (c *Client) WaitGet(ctx context.Context, key string) (KeyValue, error) {
	resp, err := c.Do(ctx, ops.Wait(&pb.Wait{Keys: [][]byte{[]byte(key)}, ReturnValues: true}))
	return keyValueOf(ops.Awaited(resp)), err
}

// Add adds delta to a counter kept as decimal text, and returns the sum. A
// missing key counts as 0. Other text, or overflow, is ErrNotANumber.
func (c *Client) Add(ctx context.Context, key string, delta int64) (sum int64, err error) {
	result, err := c.doOp(ctx, OpAdd(key, delta).op)
	return result.GetSum(), err
}

// Append extends a key's value, creating a missing key, and returns its new length.
func (c *Client) Append(ctx context.Context, key string, value []byte) (length int64, err error) {
	result, err := c.doOp(ctx, OpAppend(key, value).op)
	return result.GetCount(), err
}

// CompareAndSet writes value if the key exists and holds expected. Either way,
// current is the key as the call left it. SetIfAbsent requires a missing key instead.
func (c *Client) CompareAndSet(
	ctx context.Context, key string, expected, value []byte, opts ...SetOption,
) (current KeyValue, swapped bool, err error) {
	return c.setIf(ctx, ValueOf(key).Equal(expected), value, opts)
}

// SetIfAbsent writes value if the key does not exist. Either way, current is
// the key as the call left it, so every racing caller learns the winner's value.
func (c *Client) SetIfAbsent(
	ctx context.Context, key string, value []byte, opts ...SetOption,
) (current KeyValue, created bool, err error) {
	return c.setIf(ctx, Absent(key), value, opts)
}

func (c *Client) setIf(ctx context.Context, cond Cond, value []byte, opts []SetOption) (KeyValue, bool, error) {
	resp, err := c.Do(ctx, ops.CompareAndSet(cond.compare, bytes.Clone(value), chosenLease(opts)))
	if err != nil {
		return KeyValue{}, false, err
	}
	kv, swapped := ops.Swapped(resp, bytes.Clone(value))
	current := keyValueOf(kv)
	current.Key = string(cond.compare.GetKey())
	return current, swapped, nil
}

// Delete removes a key, and reports whether it existed.
func (c *Client) Delete(ctx context.Context, key string) (existed bool, err error) {
	result, err := c.doOp(ctx, OpDelete(key).op)
	return result.GetCount() > 0, err
}

// DeletePrefix removes all that lies below a path in one revision, and returns
// the number of keys: "trial1" takes "trial1/a", and neither "trial1" nor
// "trial10/a". The empty path takes everything below the client's prefix.
func (c *Client) DeletePrefix(ctx context.Context, path string) (deleted int64, err error) {
	result, err := c.doOp(ctx, OpDeletePrefix(path).op)
	return result.GetCount(), err
}

// NumKeys counts the keys below the client's prefix, without scanning them.
func (c *Client) NumKeys(ctx context.Context) (int64, error) {
	result, err := c.doOp(ctx, ops.Count())
	return result.GetCount(), err
}

func (c *Client) doOp(ctx context.Context, op *pb.Op) (*pb.OpResult, error) {
	resp, err := c.Do(ctx, ops.Batch(op))
	return ops.First(resp), err
}

func keyBytes(keys []string) [][]byte {
	return convertAll(keys, func(key string) []byte { return []byte(key) })
}

// convertAll returns nil for an empty list, unlike lists.Map.
func convertAll[From, To any](list []From, convert func(From) To) []To {
	if len(list) == 0 {
		return nil
	}
	return lists.Map(list, convert)
}
