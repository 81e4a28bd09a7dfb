// Package check verifies the history that clients recorded while faults were injected into a cluster.
//
// A check returns nil, a violation, or an error that wraps ErrInconclusive. Only nil is a pass. All times are relative
// to the start of the run, on a single clock that the clients share.
package check

import (
	"fmt"
	"slices"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

// History is the record of one run, during which nobody else wrote.
type History struct {
	// Operations under different prefixes share no key, queue or lease, and each prefix starts out empty.
	Operations []Operation
	// Watches each cover the whole keyspace from Before to After, or further.
	Watches       []Watch
	Before, After Snapshot

	Counters []Counter
	Leases   []Lease
	Barriers []Barrier
	Seats    []Seat
	Waits    []Wait
}

// Snapshot is the whole keyspace at one revision.
type Snapshot struct {
	Revision int64
	KVs      []*pb.KeyValue
}

type Operation struct {
	// Client names the caller and its route to the cluster.
	Client string
	// Name is what a user would call it, such as "etcd compare-and-set".
	Name string
	// Terse is set for TCPStore's responses, which have no revisions, versions or leases, and have a count only for a
	// delete or a queue's length.
	Terse    bool
	Request  *pb.Request
	Response *pb.Response
	Err      error
	Span
}

// Outcome says what a call's result tells about its effect.
type Outcome int

const (
	// Answered calls got a response, or an error that the model must also produce.
	Answered Outcome = iota
	// NoEffect calls got no answer and changed nothing.
	NoEffect
	// Unknown writes may take effect at any time after the call, or never.
	Unknown
	// ResultLost writes took effect before they returned.
	ResultLost
)

var unanswered = []pb.Code{
	pb.Code_CODE_NO_QUORUM, pb.Code_CODE_UNREACHABLE, pb.Code_CODE_TIMEOUT, pb.Code_CODE_CLOSED,
	pb.Code_CODE_SESSION_EXPIRED,
}

// Outcome trusts the store's errors: if the store said that a write was not applied, any trace of it is a violation.
func (o Operation) Outcome() Outcome {
	failure := pb.AsError(o.Err)
	switch {
	case o.Err == nil:
		return Answered
	case failure == nil || failure.GetOutcomeUnknown():
		if request.KindOf(o.Request) == request.Write {
			return Unknown
		}
		return NoEffect
	case failure.GetCode() == pb.Code_CODE_RESULT_LOST:
		return ResultLost
	case slices.Contains(unanswered, failure.GetCode()):
		return NoEffect
	default:
		return Answered
	}
}

func (o Operation) String() string {
	return o.step(false).String()
}

func (o Operation) step(offending bool) Step {
	asked := backend.Envelope(o.Request)
	asked.Prefix = nil
	step := o.describe(o.Client, offending, "%s → %s", o.Name, o.describeEnd())
	step.Request = fmt.Sprint(asked)
	return step
}

func (o Operation) describeEnd() string {
	if o.Outcome() != Answered {
		return o.Err.Error()
	}
	return describe(o.Response, pb.AsError(o.Err).GetCode())
}

// Enough requires that each named operation succeeded at least atLeast times. Without this check, a store that answers
// nothing would pass.
func Enough(operations []Operation, names []string, atLeast int) error {
	succeeded := map[string]int{}
	for _, o := range operations {
		if o.Err == nil {
			succeeded[o.Name]++
		}
	}
	for _, name := range names {
		if succeeded[name] < atLeast {
			return tooFew(name+" calls succeeded", succeeded[name], atLeast)
		}
	}
	return nil
}
