// Package importer copies one revision of a live etcd into an empty cluster, and
// checks the copy.
package importer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// maxAttempts bounds the copies that compaction may cut short.
	maxAttempts = 5
	// etcd walks the rest of its index for each page, so pages are as large as is safe.
	firstPageKeys = 32
	maxPageKeys   = 50_000
	pageBytes     = 8 << 20
	// Only the last key of a chunk may take it past chunkBytes.
	chunkBytes   = 1 << 20
	chunkLeases  = 10_000
	leaseLookups = 32 // at once
	abortTimeout = 2 * time.Second
)

// Config describes an import.
type Config struct {
	From Source
	To   backend.Backend
	// Timeout bounds each call to either side. Zero means no bound.
	Timeout time.Duration
	// Progress is told of each step forward. Each phase has a format of its own.
	Progress func(format string, args ...any)
}

// Result describes a copy that is in place.
type Result struct {
	Revision int64 `json:"revision"`
	Keys     int64 `json:"keys"`
	Bytes    int64 `json:"bytes"`
	Leases   int64 `json:"leases"`
	// SourceRevision is etcd's after the check; zero if it no longer answered.
	SourceRevision int64 `json:"source_revision"`
}

// Run imports. After an error the cluster is as it was, unless the error says otherwise.
func Run(ctx context.Context, cfg Config) (Result, error) {
	from, err := dial(cfg.From, cfg.Timeout)
	if err != nil {
		return Result{}, err
	}
	defer from.close()
	for attempt := 1; ; attempt++ {
		c := &copying{
			Config: cfg, kv: etcdserverpb.NewKVClient(from), lessor: etcdserverpb.NewLeaseClient(from),
			leases: map[int64]*pb.Lease{},
		}
		err := c.run(ctx)
		switch {
		case !errors.Is(err, rpctypes.ErrCompacted):
			return c.Result, err
		case attempt == maxAttempts:
			return Result{}, fmt.Errorf("etcd compacted the revision being copied %d times in a row; stop its "+
				"writers or its compaction, and import again", attempt)
		}
		c.Progress("etcd has compacted revision %d; starting over", c.Revision)
	}
}

// copying is one attempt, at one revision.
type copying struct {
	Config
	Result
	kv     etcdserverpb.KVClient
	lessor etcdserverpb.LeaseClient

	id     *pb.Token
	chunks []fingerprint
	// leases has nil for those that are yet to be looked up.
	leases map[int64]*pb.Lease
}

var wholeKeyspace = []byte{0}

func (c *copying) run(ctx context.Context) error {
	head, err := c.kv.Range(ctx, &etcdserverpb.RangeRequest{
		Key: wholeKeyspace, RangeEnd: wholeKeyspace, CountOnly: true,
	})
	if err != nil {
		return err
	}
	c.Revision, c.Keys = head.GetHeader().GetRevision(), head.GetCount()
	begun, err := c.do(ctx, ops.BeginImport(c.Revision))
	if err != nil {
		return err
	}
	c.id = begun.GetImportId()
	// Leases come last, so that their remaining time is fresh.
	if err = c.copyKeys(ctx); err == nil {
		err = c.copyLeases(ctx)
	}
	if err != nil {
		c.abort(ctx)
		return err
	}
	committing := time.Now()
	if _, err := c.do(ctx, ops.CommitImport(c.id, c.Keys, int64(len(c.leases)))); err != nil {
		return fmt.Errorf("committing the import: %w", err)
	}
	if err := c.check(ctx, committing); err != nil {
		return fmt.Errorf("the import is in place, but checking it failed: %w", err)
	}
	if latest, err := c.kv.Range(ctx, &etcdserverpb.RangeRequest{Key: wholeKeyspace, CountOnly: true}); err == nil {
		c.SourceRevision = latest.GetHeader().GetRevision()
	}
	return nil
}

func (c *copying) do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	ctx, cancel := bound(ctx, c.Timeout)
	defer cancel()
	return c.To.Do(ctx, req)
}

func (c *copying) stage(ctx context.Context, chunk *pb.Import_Chunk) error {
	_, err := c.do(ctx, ops.StageImport(c.id, chunk))
	return err
}

// abort frees the members' memory sooner than they would themselves.
func (c *copying) abort(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
	defer cancel()
	_, _ = c.To.Do(ctx, ops.AbortImport(c.id))
}

func (c *copying) copyKeys(ctx context.Context) error {
	next := &etcdserverpb.RangeRequest{
		Key: wholeKeyspace, RangeEnd: wholeKeyspace, Revision: c.Revision, Limit: firstPageKeys,
	}
	var copied int64
	report := func() { c.Progress("copying revision %d: %d of %d keys", c.Revision, copied, c.Keys) }
	for report(); ; {
		page, err := c.kv.Range(ctx, next)
		// The values have become larger than the page size assumed.
		if status.Code(err) == codes.ResourceExhausted && next.Limit > 1 {
			next.Limit = max(next.Limit/16, 1)
			continue
		} else if err != nil {
			return err
		}
		chunk := &pb.Import_Chunk{}
		size := 0
		bytesBefore := c.Bytes
		for i, kv := range page.GetKvs() {
			chunk.Kvs = append(chunk.Kvs, &pb.KeyValue{
				Key: kv.GetKey(), Value: kv.GetValue(), Lease: kv.GetLease(),
				CreateRevision: kv.GetCreateRevision(), ModRevision: kv.GetModRevision(), Version: kv.GetVersion(),
			})
			if kv.GetLease() != 0 {
				c.leases[kv.GetLease()] = nil
			}
			if size += len(kv.GetKey()) + len(kv.GetValue()); size < chunkBytes && i < len(page.GetKvs())-1 {
				continue
			}
			if err := c.stage(ctx, chunk); err != nil {
				return err
			}
			c.chunks = append(c.chunks, fingerprintOf(chunk.GetKvs()))
			copied, c.Bytes = copied+int64(len(chunk.GetKvs())), c.Bytes+int64(size)
			report()
			chunk, size, next.Key = &pb.Import_Chunk{}, 0, after(kv.GetKey())
		}
		if !page.GetMore() || len(page.GetKvs()) == 0 {
			return nil
		}
		fitting := next.Limit * pageBytes / max(c.Bytes-bytesBefore, 1)
		next.Limit = max(min(fitting, next.Limit*4, maxPageKeys), 1)
	}
}

// after is the least key above key.
func after(key []byte) []byte { return slices.Concat(key, []byte{0}) }

// copyLeases takes those that etcd has now, and those of the copied keys.
func (c *copying) copyLeases(ctx context.Context) error {
	listed, err := c.lessor.LeaseLeases(ctx, &etcdserverpb.LeaseLeasesRequest{})
	if err != nil {
		return err
	}
	for _, lease := range listed.GetLeases() {
		c.leases[lease.GetID()] = nil
	}
	var copied int64
	for ids := range slices.Chunk(slices.Sorted(maps.Keys(c.leases)), chunkLeases) {
		leases := make([]*pb.Lease, len(ids))
		lookups, lookupCtx := errgroup.WithContext(ctx)
		lookups.SetLimit(leaseLookups)
		for i, id := range ids {
			lookups.Go(func() (err error) {
				leases[i], err = c.lookUp(lookupCtx, id)
				return err
			})
		}
		if err := lookups.Wait(); err != nil {
			return err
		}
		if err := c.stage(ctx, &pb.Import_Chunk{Leases: leases}); err != nil {
			return err
		}
		for _, lease := range leases {
			if c.leases[lease.GetId()] = lease; lease.GetRemainingMs() > 0 {
				c.Leases++
			}
		}
		copied += int64(len(ids))
		c.Progress("copying leases: %d of %d", copied, len(c.leases))
	}
	return nil
}

func (c *copying) lookUp(ctx context.Context, id int64) (*pb.Lease, error) {
	found, err := c.lessor.LeaseTimeToLive(ctx, &etcdserverpb.LeaseTimeToLiveRequest{ID: id})
	if err != nil {
		return nil, err
	}
	// A lease that has ended is copied with no time left. Dropping its keys
	// instead would falsify the revision, and hide their deletion from watchers.
	if found.GetTTL() < 0 {
		return &pb.Lease{Id: id, TtlMs: request.MinLeaseTTLMillis}, nil
	}
	// etcd rounds down, and a lease must not end early.
	ttl := found.GetGrantedTTL()
	return &pb.Lease{Id: id, TtlMs: ttl * 1000, RemainingMs: min(found.GetTTL()+1, ttl) * 1000}, nil
}
