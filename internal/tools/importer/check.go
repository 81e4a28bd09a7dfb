package importer

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// ErrMismatch marks a copy that is not what etcd sent.
var ErrMismatch = errors.New("the copy differs from etcd's data")

// fingerprint is a digest of consecutive keys, so that the check need not keep them.
type fingerprint struct {
	keys   int64
	digest [sha256.Size]byte
}

func fingerprintOf(kvs []*pb.KeyValue) fingerprint {
	digest := sha256.New()
	for _, kv := range kvs {
		_, _ = fmt.Fprintln(digest, len(kv.GetKey()), len(kv.GetValue()), kv.GetCreateRevision(), kv.GetModRevision(),
			kv.GetVersion(), kv.GetLease())
		digest.Write(kv.GetKey())
		digest.Write(kv.GetValue())
	}
	return fingerprint{int64(len(kvs)), [sha256.Size]byte(digest.Sum(nil))}
}

// check reads the cluster back, as any client would.
func (c *copying) check(ctx context.Context, committing time.Time) error {
	if err := c.checkLeases(ctx, committing); err != nil {
		return err
	}
	page := ops.Page{Revision: c.Revision}
	checked := int64(0)
	for _, want := range c.chunks {
		page.Size = want.keys
		response, err := c.do(ctx, page.Request())
		if err != nil {
			return err
		}
		if fingerprintOf(ops.First(response).GetKvs()) != want {
			return fmt.Errorf("%w in the %d keys from %.256q on", ErrMismatch, want.keys, page.From)
		}
		page = page.Next(response)
		checked += want.keys
		c.Progress("checking: %d of %d keys", checked, c.Keys)
	}
	if len(page.From) > 0 {
		return fmt.Errorf("%w: it has more than %d keys", ErrMismatch, checked)
	}
	return nil
}

func (c *copying) checkLeases(ctx context.Context, committing time.Time) error {
	response, err := c.do(ctx, &pb.Request{Body: &pb.Request_ListLeases{ListLeases: &pb.ListLeases{}}})
	if err != nil {
		return err
	}
	ttls := map[int64]int64{}
	for _, lease := range response.GetLeases().GetLeases() {
		ttls[lease.GetId()] = lease.GetTtlMs()
	}
	// Cluster time is never faster than ours, but its stamps come in steps.
	mayHaveEnded := (time.Since(committing) + time.Second).Milliseconds()
	for id, want := range c.leases {
		if ttl, alive := ttls[id]; ttl != want.GetTtlMs() && (alive || want.GetRemainingMs() > mayHaveEnded) {
			return fmt.Errorf("%w: lease %d is missing or has another TTL", ErrMismatch, id)
		}
	}
	return nil
}
