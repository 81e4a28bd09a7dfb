package proxy

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The cluster does not record a lease's prefix, and a proxy must stay stateless. Recording the prefix in a key would
// raise the revision and show up in ranges and watches. So a lease belongs to a prefix in one of three ways:
//
//   - The proxy chose its id, whose upper half is the prefix's tag.
//   - The client chose its id, and it has a marker: a second lease, whose id is a hash
//     of the prefix and the first's id, and which is renewed and revoked with it.
//   - It was granted elsewhere or imported, and holds keys, all of them below the prefix.

const (
	serialMask = 1<<32 - 1
	// A marker's TTL is whole seconds plus markerMillis. Callers are granted only whole seconds, so they cannot forge a
	// marker.
	markerMillis = 1
)

func hashID(format string, args ...any) int64 {
	sum := sha256.Sum256(fmt.Appendf(nil, format, args...))
	return int64(binary.BigEndian.Uint64(sum[:]) & math.MaxInt64)
}

// tag returns the upper half of the prefix's lease ids. The proxy never uses the tag itself as an id. Bit 62 is set to
// keep it away from small ids.
func (c confinement) tag() int64 { return hashID("tag %s", c.prefix)&^serialMask | 1<<62 }

func (c confinement) tagged(id int64) bool { return id&^serialMask == c.tag() }

func (c confinement) markerID(id int64) int64 { return hashID("marker %d %s", id, c.prefix) }

func isMarker(lease *pb.Lease) bool { return lease.GetTtlMs()%1000 == markerMillis }

func leaseNotFound(id int64) error {
	return pb.Errorf(pb.Code_CODE_LEASE_NOT_FOUND, "lease %d does not exist", id)
}

func isGone(err error) bool { return backend.HasCode(err, pb.Code_CODE_LEASE_NOT_FOUND) }

// withCredentialOf copies the caller's credential to a request that the proxy created.
func withCredentialOf(caller, req *pb.Request) *pb.Request {
	req.Credential = caller.GetCredential()
	return req
}

func lookUp(get *pb.LeaseGet) *pb.Request {
	return &pb.Request{Body: &pb.Request_LeaseGet{LeaseGet: get}}
}

// checkLease fails unless a lease belongs to the prefix, and reports whether it has a marker.
func (c confinement) checkLease(ctx context.Context, req *pb.Request, id int64) (marked bool, err error) {
	if c.tagged(id) {
		return false, nil
	}
	resp, err := c.Backend.Do(ctx, withCredentialOf(req, lookUp(&pb.LeaseGet{Id: c.markerID(id)})))
	if err == nil && isMarker(resp.GetLease()) || err != nil && !isGone(err) {
		return err == nil, err
	}
	store := c.Backend
	if c.cluster != nil {
		store = c.cluster
	}
	resp, err = store.Do(ctx, withCredentialOf(req, lookUp(&pb.LeaseGet{Id: id, Keys: c.cluster != nil})))
	if err != nil {
		return false, err
	}
	outside := func(key []byte) bool { return !bytes.HasPrefix(key, []byte(c.prefix+"/")) }
	if keys := resp.GetLease().GetKeys(); len(keys) == 0 || slices.ContainsFunc(keys, outside) {
		return false, denied(c.prefix, "lease %d does not belong to it", id)
	}
	return false, nil
}

func (c confinement) grant(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	id := req.GetLeaseGrant().GetId()
	ttl := (req.GetLeaseGrant().GetTtlMs() + 999) / 1000 * 1000
	grant := func(id, ttl int64) (*pb.Response, error) {
		return c.Backend.Do(ctx, withCredentialOf(req, ops.Grant(&pb.LeaseGrant{Id: id, TtlMs: ttl})))
	}
	for id == 0 {
		resp, err := grant(c.tag()+1+rand.Int64N(serialMask), ttl)
		if !backend.HasCode(err, pb.Code_CODE_LEASE_EXISTS) {
			return resp, err
		}
	}
	resp, err := grant(id, ttl)
	if err != nil || c.tagged(id) {
		return resp, err
	}
	markerTTL := min(ttl, request.MaxLeaseTTLMillis-1000) + markerMillis
	if _, err = grant(c.markerID(id), markerTTL); backend.HasCode(err, pb.Code_CODE_LEASE_EXISTS) {
		// The marker is left over from an earlier lease with this id, and would expire at the wrong time.
		_, _ = c.Backend.Do(ctx, withCredentialOf(req, ops.Revoke(c.markerID(id))))
		_, err = grant(c.markerID(id), markerTTL)
	}
	if err != nil {
		_, _ = c.Backend.Do(ctx, withCredentialOf(req, ops.Revoke(id))) // if this fails, the lease expires
		return nil, err
	}
	return resp, nil
}

// renew handles the marker after the lease, and revoke handles it before. So a caller that gives up halfway never
// leaves a marker for an id that someone else could be granted.
func (c confinement) renew(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	id := req.GetLeaseRenew().GetId()
	marked, err := c.checkLease(ctx, req, id)
	if err != nil {
		return nil, err
	}
	resp, err := c.Backend.Do(ctx, req)
	if err == nil && marked {
		if _, err := c.Backend.Do(ctx, withCredentialOf(req, ops.Renew(c.markerID(id)))); err != nil && !isGone(err) {
			return nil, err
		}
	}
	return resp, err
}

func (c confinement) revoke(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	id := req.GetLeaseRevoke().GetId()
	marked, err := c.checkLease(ctx, req, id)
	if err != nil {
		return nil, err
	}
	if marked {
		if _, err := c.Backend.Do(ctx, withCredentialOf(req, ops.Revoke(c.markerID(id)))); err != nil && !isGone(err) {
			return nil, err
		}
	}
	return c.Backend.Do(ctx, req)
}

func (c confinement) getLease(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	id := req.GetLeaseGet().GetId()
	if _, err := c.checkLease(ctx, req, id); backend.HasCode(err, pb.Code_CODE_PERMISSION_DENIED) {
		return nil, leaseNotFound(id)
	} else if err != nil {
		return nil, err
	}
	return c.Backend.Do(ctx, req)
}

// listLeases lists the leases that were granted through the prefix.
func (c confinement) listLeases(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	resp, err := c.Backend.Do(ctx, req)
	if err != nil {
		return nil, err
	}
	markers := map[int64]bool{}
	own := &pb.LeaseList{}
	for _, lease := range resp.GetLeases().GetLeases() {
		if isMarker(lease) {
			markers[lease.GetId()] = true
		}
	}
	for _, lease := range resp.GetLeases().GetLeases() {
		if c.tagged(lease.GetId()) || markers[c.markerID(lease.GetId())] {
			own.Leases = append(own.Leases, lease)
		}
	}
	return &pb.Response{Revision: resp.GetRevision(), Leases: own}, nil
}

// checkAttachments rejects a transaction that would attach a key to a lease outside the prefix.
//
// A missing lease is an error only if its branch runs, but someone could grant that lease before then. So the returned
// request refers to the tag instead, which is never granted.
func (c confinement) checkAttachments(ctx context.Context, req *pb.Request) (*pb.Request, error) {
	checked, missing := map[int64]bool{0: true}, map[int64]bool{}
	for _, put := range putsIn(req.GetTxn()) {
		if id := put.GetLease(); !checked[id] {
			checked[id] = true
			if _, err := c.checkLease(ctx, req, id); isGone(err) {
				missing[id] = true
			} else if err != nil {
				return nil, err
			}
		}
	}
	if len(missing) > 0 {
		req = proto.CloneOf(req)
		for _, put := range putsIn(req.GetTxn()) {
			if missing[put.GetLease()] {
				put.Lease = c.tag()
			}
		}
	}
	return req, nil
}

func putsIn(txn *pb.Txn) (puts []*pb.PutOp) {
	for _, op := range slices.Concat(txn.GetSuccess(), txn.GetFailure()) {
		if put := op.GetPut(); put != nil {
			puts = append(puts, put)
		} else if nested := op.GetTxn(); nested != nil {
			puts = append(puts, putsIn(nested)...)
		}
	}
	return puts
}
