// Package lease is the table of leases and their deadlines in cluster time.
package lease

import (
	"cmp"
	"iter"

	"github.com/tidwall/btree"

	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// GraceMillis is how long a holder has to reconnect after an outage.
const GraceMillis = 3000

// Lease is one lease. Its times are in milliseconds.
type Lease struct {
	ID, TTL, RenewedAt, Deadline int64
	// Owner identifies the user who granted the lease, or is zero.
	Owner uint64
	// graced is set from the time an outage extends the deadline until the next renewal. Each renewal earns one grace
	// period, so a cluster that keeps crashing does not keep a dead lease alive.
	graced bool
}

type expiry struct{ deadline, id int64 }

// Table is not safe for concurrent use.
type Table struct {
	byID       *btree.Map[int64, Lease]
	byDeadline *btree.BTreeG[expiry]
}

func NewTable() *Table {
	return &Table{
		byID: &btree.Map[int64, Lease]{},
		byDeadline: btree.NewBTreeGOptions(func(a, b expiry) bool {
			return cmp.Or(cmp.Compare(a.deadline, b.deadline), cmp.Compare(a.id, b.id)) < 0
		}, btree.Options{NoLocks: true}),
	}
}

func (t *Table) Len() int { return t.byID.Len() }

func (t *Table) Get(id int64) (Lease, bool) { return t.byID.Get(id) }

// All returns a copy of the leases, in the order of their ids.
func (t *Table) All() []Lease { return t.byID.Values() }

// Renew creates a lease, or resets an existing lease's deadline to a full TTL.
func (t *Table) Renew(id, ttl, now int64, owner uint64) Lease {
	lease := Lease{ID: id, Owner: owner, TTL: ttl, RenewedAt: now, Deadline: now + ttl}
	t.set(lease)
	return lease
}

func (t *Table) set(lease Lease) {
	if old, replaced := t.byID.Set(lease.ID, lease); replaced {
		t.byDeadline.Delete(expiry{old.Deadline, old.ID})
	}
	t.byDeadline.Set(expiry{lease.Deadline, lease.ID})
}

func (t *Table) Remove(id int64) {
	if old, ok := t.byID.Delete(id); ok {
		t.byDeadline.Delete(expiry{old.Deadline, id})
	}
}

// Overdue returns the lease that expired first, if any has.
func (t *Table) Overdue(now int64) (id int64, ok bool) {
	first, ok := t.byDeadline.Min()
	return first.id, ok && first.deadline <= now
}

// ExtendAfterOutage gives each lease at least GraceMillis from now, unless it has had its grace period.
func (t *Table) ExtendAfterOutage(now int64) {
	deadline := now + GraceMillis
	var soon []int64
	t.byDeadline.Scan(func(e expiry) bool {
		if e.deadline < deadline {
			soon = append(soon, e.id)
		}
		return e.deadline < deadline
	})
	for _, id := range soon {
		if lease, _ := t.Get(id); !lease.graced {
			lease.Deadline, lease.graced = deadline, true
			t.set(lease)
		}
	}
}

// Freeze takes a copy-on-write snapshot of the table, in constant time. The caller must hold the write lock.
func (t *Table) Freeze() iter.Seq[*logpb.Record] {
	frozen := t.byID.Copy()
	return func(yield func(*logpb.Record) bool) {
		frozen.Scan(func(id int64, l Lease) bool {
			return yield(&logpb.Record{Record: &logpb.Record_Lease{Lease: &logpb.Lease{
				Id: id, TtlMs: l.TTL, RenewedMs: l.RenewedAt, DeadlineMs: l.Deadline, Graced: l.graced, Owner: l.Owner,
			}}})
		})
	}
}

// Load adds a lease from a snapshot.
func (t *Table) Load(r *logpb.Lease) {
	t.set(Lease{
		ID: r.GetId(), TTL: r.GetTtlMs(), RenewedAt: r.GetRenewedMs(), Deadline: r.GetDeadlineMs(),
		graced: r.GetGraced(), Owner: r.GetOwner(),
	})
}
