package auth

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"runtime"
	"slices"
	"sync"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

// maxQueued limits the password checks that may wait for a CPU core.
const maxQueued = 4096

// Password hashing is slow by design, so it may use only a quarter of the cores, and at least one.
var hashing = newHashQueue(max(1, runtime.GOMAXPROCS(0)/4))

// hashQueue schedules password checks so that wrong passwords delay only their senders. The next core goes to the host
// with the fewest failures. Among the callers on one host, such as those behind a proxy, it goes to the connection and
// user name with the fewest. The order never depends on whether a waiting password is correct.
type hashQueue struct {
	mu      sync.Mutex
	idle    int
	waiting []*attempt // oldest first
	// records has an entry for each host, connection and user name that has attempts in progress.
	records map[any]*record
}

type record struct {
	key                any
	attempts, failures int
}

type attempt struct {
	host, connection, user *record
	// turn receives nil when the attempt is given a core, or an error if it is rejected.
	turn chan error
}

func newHashQueue(cores int) *hashQueue { return &hashQueue{idle: cores, records: map[any]*record{}} }

// run calls work once a core is free. from is the caller's address, which is zero for a caller in this process.
func (q *hashQueue) run(ctx context.Context, from netip.AddrPort, user string, work func() error) (err error) {
	a := q.join(from, user)
	hasCore := false
	defer func() { q.leave(a, hasCore, errors.Is(err, request.ErrWrongPassword)) }()
	select {
	case err := <-a.turn:
		if hasCore = err == nil; !hasCore {
			return err
		}
		return work()
	case <-ctx.Done():
		hasCore = !q.withdraw(a) && <-a.turn == nil
		return backend.Interrupted(ctx, nil, false)
	}
}

func (q *hashQueue) join(from netip.AddrPort, user string) *attempt {
	q.mu.Lock()
	defer q.mu.Unlock()
	a := &attempt{
		host: q.hold(hostOf(from.Addr())), connection: q.hold(from), user: q.hold(user), turn: make(chan error, 1),
	}
	q.waiting = append(q.waiting, a)
	if len(q.waiting) > maxQueued {
		last := a
		for _, other := range slices.Backward(q.waiting) {
			if compareAttempts(other, last) > 0 {
				last = other
			}
		}
		q.answer(last, pb.Errorf(pb.Code_CODE_BUSY, "%d logins are already waiting", maxQueued))
	}
	q.giveTurns()
	return a
}

// hostOf maps all the addresses that one machine can choose from (loopback, or an IPv6 /64) to one address.
func hostOf(address netip.Addr) netip.Addr {
	if address.IsLoopback() {
		return netip.IPv6Loopback()
	}
	if network, _ := address.Prefix(64); address.Is6() {
		return network.Addr()
	}
	return address
}

func compareAttempts(a, b *attempt) int {
	return cmp.Or(
		cmp.Compare(a.host.failures, b.host.failures),
		cmp.Compare(a.connection.failures+a.user.failures, b.connection.failures+b.user.failures),
	)
}

// withdraw cancels an attempt, and reports whether it was still waiting.
func (q *hashQueue) withdraw(a *attempt) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.remove(a)
}

func (q *hashQueue) leave(a *attempt, hadCore, failed bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range []*record{a.host, a.connection, a.user} {
		if failed {
			r.failures++
		}
		if r.attempts--; r.attempts == 0 {
			delete(q.records, r.key)
		}
	}
	if hadCore {
		q.idle++
		q.giveTurns()
	}
}

// The remaining methods require q.mu to be held.

func (q *hashQueue) hold(key any) *record {
	if q.records[key] == nil {
		q.records[key] = &record{key: key}
	}
	q.records[key].attempts++
	return q.records[key]
}

func (q *hashQueue) giveTurns() {
	for ; q.idle > 0 && len(q.waiting) > 0; q.idle-- {
		q.answer(slices.MinFunc(q.waiting, compareAttempts), nil)
	}
}

func (q *hashQueue) answer(a *attempt, err error) {
	q.remove(a)
	a.turn <- err
}

func (q *hashQueue) remove(a *attempt) bool {
	i := slices.Index(q.waiting, a)
	if i >= 0 {
		q.waiting = slices.Delete(q.waiting, i, i+1)
	}
	return i >= 0
}
