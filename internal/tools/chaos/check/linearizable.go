package check

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// anyAnswer is the output of a write whose answer the client never learned.
const anyAnswer = "?"

var model = porcupine.Model{
	Init: func() any { return newStore() },
	Step: func(state, input, output any) (bool, any) {
		next, answer := typed[store](state).step(typed[Operation](input))
		return output == anyAnswer || output == answer, next
	},
	Equal: func(a, b any) bool { return typed[store](a).equal(typed[store](b)) },
}

// typed converts a value that this file passed to Porcupine back to its type.
func typed[T any](value any) T {
	t, _ := value.(T)
	return t
}

// notLinearizable reports the end of the longest valid linearization, and the calls that could not extend it.
func notLinearizable(prefix string, operations []porcupine.Operation, info porcupine.LinearizationInfo) error {
	const shown = 12
	var longest []int
	for _, order := range info.PartialLinearizations()[0] {
		if len(order) > len(longest) {
			longest = order
		}
	}
	var steps []Step
	for _, i := range longest[max(len(longest)-shown, 0):] {
		steps = append(steps, typed[Operation](operations[i].Input).step(false))
	}
	firstReturn := int64(math.MaxInt64)
	for i, o := range operations {
		if !slices.Contains(longest, i) && o.Call <= firstReturn {
			firstReturn = min(firstReturn, o.Return)
			steps = append(steps, typed[Operation](o.Input).step(true))
		}
	}
	return violation(steps,
		"no order explains the calls under %q: after the %d that can be ordered, none can come next",
		prefix, len(longest))
}

// Linearizable requires that the operations could have run one at a time, each
// at some instant between its call and its return. It searches for at most limit.
func Linearizable(operations []Operation, limit time.Duration) error {
	deadline := time.Now().Add(limit)
	byPrefix := map[string][]porcupine.Operation{}
	for _, whole := range slices.SortedFunc(slices.Values(operations), byCall) {
		if whole.Outcome() == NoEffect {
			continue
		}
		prefix := string(whole.Request.GetPrefix())
		for _, o := range splitWait(whole) {
			byPrefix[prefix] = append(byPrefix[prefix], forPorcupine(o))
		}
	}
	if len(byPrefix) == 0 {
		return tooFew("calls were answered", 0, 1)
	}
	var undecided error
	for _, prefix := range slices.Sorted(maps.Keys(byPrefix)) {
		result, info := porcupine.Unknown, porcupine.LinearizationInfo{}
		// Give each prefix only half of the remaining time, since a later one may hold a violation.
		if left := time.Until(deadline) / 2; left > 0 {
			result, info = porcupine.CheckOperationsVerbose(model, byPrefix[prefix], left)
		}
		switch result {
		case porcupine.Ok:
		case porcupine.Illegal:
			return notLinearizable(prefix, byPrefix[prefix], info)
		case porcupine.Unknown:
			undecided = cmp.Or(undecided,
				fmt.Errorf("%w: ran out of time (%v) at prefix %q", ErrInconclusive, limit, prefix))
		}
	}
	return undecided
}

func byCall(a, b Operation) int { return cmp.Compare(a.Called, b.Called) }

func forPorcupine(o Operation) porcupine.Operation {
	converted := porcupine.Operation{Input: o, Output: anyAnswer, Call: int64(o.Called), Return: int64(o.Returned)}
	if o.Outcome() == Answered {
		converted.Output = o.describeEnd()
	} else if o.Outcome() == Unknown {
		// Taking effect after all other calls is equivalent to never taking effect.
		converted.Return = math.MaxInt64
	}
	return converted
}

// splitWait turns a wait for several keys into a wait for each over the same
// interval, since the keys need not all exist at one instant.
func splitWait(whole Operation) []Operation {
	wait, seen := whole.Request.GetWait(), whole.Response.GetWait().GetKvs()
	if len(wait.GetKeys()) < 2 {
		return []Operation{whole}
	}
	var parts []Operation
	for i, key := range wait.GetKeys() {
		part := whole
		part.Request = ops.Wait(&pb.Wait{Keys: [][]byte{key}, ReturnValues: wait.GetReturnValues()})
		part.Response = &pb.Response{}
		if i < len(seen) {
			part.Response.Wait = &pb.WaitResult{Kvs: seen[i : i+1]}
		}
		parts = append(parts, part)
	}
	return parts
}

// RevisionsAdvance requires that no transaction reports an older revision than one that returned before it was called.
// Unlike Linearizable it spans prefixes, and so catches a stale read even of keys that did not change.
func RevisionsAdvance(operations []Operation) error {
	called := slices.DeleteFunc(slices.Clone(operations), func(o Operation) bool {
		return o.Terse || o.Response.GetTxn() == nil
	})
	slices.SortFunc(called, byCall)
	returned := slices.SortedFunc(slices.Values(called), func(a, b Operation) int {
		return cmp.Compare(a.Returned, b.Returned)
	})
	var newest Operation
	for _, o := range called {
		for ; returned[0].Returned < o.Called; returned = returned[1:] {
			if returned[0].Response.GetRevision() > newest.Response.GetRevision() {
				newest = returned[0]
			}
		}
		if o.Response.GetRevision() < newest.Response.GetRevision() {
			return violation([]Step{newest.step(false), o.step(true)}, "the revision went back from %d to %d",
				newest.Response.GetRevision(), o.Response.GetRevision())
		}
	}
	return nil
}
