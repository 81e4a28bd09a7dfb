package client

import (
	"context"
	"time"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// LeaseID names a lease. No lease has the id zero. Leases belong to the whole
// cluster, whatever the client's prefix.
type LeaseID int64

// Lease describes a live lease. Its times stand still while the cluster cannot take renewals.
type Lease struct {
	ID        LeaseID
	TTL       time.Duration
	Remaining time.Duration
	// Keys are those under the lease that lie below the client's prefix.
	Keys []string
}

// Grant creates a lease that ends, deleting its keys, once it has gone ttl
// without renewal. The shortest ttl is half a second.
func (c *Client) Grant(ctx context.Context, ttl time.Duration) (LeaseID, error) {
	sent := time.Now()
	resp, err := c.Do(ctx, ops.Grant(&pb.LeaseGrant{TtlMs: ttl.Milliseconds()}))
	if err != nil {
		return 0, err
	}
	id := LeaseID(resp.GetLease().GetId())
	c.granted.Store(&grant{id, sent, time.Duration(resp.GetLease().GetTtlMs()) * time.Millisecond})
	return id, nil
}

// grant is a lease that lasts for ttl after sent, at least.
type grant struct {
	id   LeaseID
	sent time.Time
	ttl  time.Duration
}

// Renew gives a lease its full time again, and returns that time. KeepAlive does so regularly.
func (c *Client) Renew(ctx context.Context, id LeaseID) (ttl time.Duration, err error) {
	resp, err := c.Do(ctx, ops.Renew(int64(id)))
	return time.Duration(resp.GetLease().GetTtlMs()) * time.Millisecond, err
}

// Revoke ends a lease now, and deletes its keys in one revision.
func (c *Client) Revoke(ctx context.Context, id LeaseID) error {
	c.granted.Store(nil)
	_, err := c.Do(ctx, ops.Revoke(int64(id)))
	return err
}

// Lease looks a lease up, without renewing it.
func (c *Client) Lease(ctx context.Context, id LeaseID) (Lease, error) {
	resp, err := c.Do(ctx, &pb.Request{Body: &pb.Request_LeaseGet{LeaseGet: &pb.LeaseGet{Id: int64(id), Keys: true}}})
	lease := resp.GetLease()
	return Lease{
		ID:        LeaseID(lease.GetId()),
		TTL:       time.Duration(lease.GetTtlMs()) * time.Millisecond,
		Remaining: time.Duration(lease.GetRemainingMs()) * time.Millisecond,
		Keys:      convertAll(lease.GetKeys(), func(key []byte) string { return string(key) }),
	}, err
}
