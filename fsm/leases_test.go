package fsm_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/fsm/internal/lease"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/fsmtest"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

const ttl = 1000

func startLeased(t *testing.T) (*fsm.Machine, *fsmtest.Log) {
	machine, log := start(t)
	log.Must(ops.Grant(&pb.LeaseGrant{Id: 1, TtlMs: ttl}), ops.Batch(ops.Put(key, nil, 1)))
	return machine, log
}

// requireExpiresIn checks the last millisecond of the key's life and the first after it.
func requireExpiresIn(t *testing.T, machine *fsm.Machine, log *fsmtest.Log, millis int64) {
	t.Helper()
	log.Advance(millis - 1)
	require.NotNil(t, current(t, machine))
	log.Advance(1)
	require.Nil(t, current(t, machine))
	require.False(t, machine.Position().HasDeadlines)
}

func TestARenewalInTheExpiringEntryIsInTime(t *testing.T) {
	machine, log := startLeased(t)
	log.TimeMillis += ttl
	require.Nil(t, log.Call(&pb.Call{Request: ops.Renew(1)})[0].GetError())
	requireExpiresIn(t, machine, log, ttl)
}

func TestAStampFromAnotherTermDoesNotCount(t *testing.T) {
	machine, log := startLeased(t)
	log.Term++
	log.Append(&logpb.Entry{Stamp: &logpb.Stamp{Term: log.Term - 1, TimeMs: 1_000_000}})
	require.Zero(t, machine.Position().TimeMillis)
	require.NotNil(t, current(t, machine))
}

func TestAnOutageGivesGraceOncePerRenewal(t *testing.T) {
	outages := map[string]func(*fsmtest.Log){
		"election": func(log *fsmtest.Log) { log.Term++; log.Call() },
		"stall": func(log *fsmtest.Log) {
			log.Append(&logpb.Entry{Stamp: &logpb.Stamp{Term: log.Term, TimeMs: log.TimeMillis, AfterOutage: true}})
		},
	}
	for name, outage := range outages {
		t.Run(name, func(t *testing.T) {
			machine, log := startLeased(t)
			outage(log)
			log.Advance(lease.GraceMillis - 1)
			log.Must(ops.Renew(1))
			outage(log)
			log.Advance(2000)
			outage(log)
			requireExpiresIn(t, machine, log, lease.GraceMillis-2000)
		})
	}
}

func TestAnElectionDoesNotRefillALease(t *testing.T) {
	machine, log := start(t)
	log.Must(ops.Grant(&pb.LeaseGrant{Id: 1, TtlMs: 20_000}), ops.Batch(ops.Put(key, nil, 1)))
	log.Advance(9000)
	log.Term++
	log.Call()
	requireExpiresIn(t, machine, log, 11_000)
}

func TestALeaseEndsInOneRevisionInKeyOrder(t *testing.T) {
	machine, log := start(t)
	id := log.Must(ops.Grant(&pb.LeaseGrant{TtlMs: ttl})).GetLease().GetId()
	require.Positive(t, id)
	for _, name := range []string{"p/c", "q", "p/a", "detached"} {
		log.Must(ops.Batch(ops.Put([]byte(name), nil, id)))
	}
	before := log.Must(ops.Batch(ops.Put([]byte("detached"), nil, 0))).GetRevision()

	response, _, err := machine.Read(&pb.Request{Prefix: []byte("p"), Body: &pb.Request_LeaseGet{LeaseGet: &pb.LeaseGet{Id: id, Keys: true}}})
	require.Nil(t, err)
	require.Equal(t, [][]byte{[]byte("a"), []byte("c")}, response.GetLease().GetKeys())

	require.Equal(t, before+1, log.Must(ops.Revoke(id)).GetRevision())
	var deleted []string
	for _, change := range machine.History().From(before + 1) {
		deleted = append(deleted, change.Key())
	}
	require.Equal(t, []string{"p/a", "p/c", "q"}, deleted)
}
