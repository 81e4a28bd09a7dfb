package check

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/muster/muster/internal/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// anyAnswer is the output of a write whose answer the client never learned.
const anyAnswer = "?"

var model = porcupine.Model{
	Init: func() any { return newStore() },
	Step: func(state, input, output any) (bool, any) {
		next, answer := typed[store](state).step(typed[Operation](input).Request)
		return output == anyAnswer || output == answer, next
	},
	Equal: func(a, b any) bool { return typed[store](a).equal(typed[store](b)) },
	DescribeOperation: func(input, output any) string {
		return fmt.Sprintf("%s {%v} -> %s", typed[Operation](input).Name, typed[Operation](input).Request, output)
	},
}

// typed recovers what this file handed to Porcupine.
func typed[T any](value any) T {
	t, _ := value.(T)
	return t
}

// NotLinearizableError holds a history that no single store could have produced.
type NotLinearizableError struct {
	Prefix string

	operations []porcupine.Operation
	info       porcupine.LinearizationInfo
}

// Error shows the end of the longest order that works, and what cannot follow it.
func (e *NotLinearizableError) Error() string {
	const shown = 8
	var longest []int
	for _, order := range e.info.PartialLinearizations()[0] {
		if len(order) > len(longest) {
			longest = order
		}
	}
	var text strings.Builder
	fmt.Fprintf(&text, "the history under prefix %q is not linearizable. After\n", e.Prefix)
	for _, i := range longest[max(len(longest)-shown, 0):] {
		fmt.Fprintln(&text, " ", e.operations[i].Input)
	}
	text.WriteString("no order explains\n")
	for i, left := 0, shown; i < len(e.operations) && left > 0; i++ {
		if !slices.Contains(longest, i) {
			fmt.Fprintln(&text, " ", e.operations[i].Input)
			left--
		}
	}
	return text.String()
}

// Draw writes the offending history as an HTML page.
func (e *NotLinearizableError) Draw(w io.Writer) error { return porcupine.Visualize(model, e.info, w) }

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
		return fmt.Errorf("%w: no operation was answered", ErrInconclusive)
	}
	for _, prefix := range slices.Sorted(maps.Keys(byPrefix)) {
		result, info := porcupine.Unknown, porcupine.LinearizationInfo{}
		if left := time.Until(deadline); left > 0 {
			result, info = porcupine.CheckOperationsVerbose(model, byPrefix[prefix], left)
		}
		switch result {
		case porcupine.Ok:
		case porcupine.Illegal:
			return &NotLinearizableError{prefix, byPrefix[prefix], info}
		case porcupine.Unknown:
			return fmt.Errorf("%w: ran out of time (%v) at prefix %q", ErrInconclusive, limit, prefix)
		}
	}
	return nil
}

func byCall(a, b Operation) int { return cmp.Compare(a.Called, b.Called) }

func forPorcupine(o Operation) porcupine.Operation {
	converted := porcupine.Operation{ClientId: o.Client, Input: o, Output: anyAnswer, Call: int64(o.Called), Return: int64(o.Returned)}
	if o.Outcome() == Answered {
		converted.Output = o.describeEnd()
	} else if o.Outcome() == Unknown {
		// Taking effect after everything else is the same as never.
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

// RevisionsAdvance requires that no transaction reports an older revision than
// one that returned before it was called. Unlike Linearizable it spans prefixes,
// and so catches a stale read even of keys that did not change.
func RevisionsAdvance(operations []Operation) error {
	called := slices.DeleteFunc(slices.Clone(operations), func(o Operation) bool { return o.Response.GetTxn() == nil })
	slices.SortFunc(called, byCall)
	returned := slices.SortedFunc(slices.Values(called), func(a, b Operation) int { return cmp.Compare(a.Returned, b.Returned) })
	var newest Operation
	for _, o := range called {
		for ; returned[0].Returned < o.Called; returned = returned[1:] {
			if returned[0].Response.GetRevision() > newest.Response.GetRevision() {
				newest = returned[0]
			}
		}
		if o.Response.GetRevision() < newest.Response.GetRevision() {
			return fmt.Errorf("the revision went back from %d to %d:\n  %s\n  %s",
				newest.Response.GetRevision(), o.Response.GetRevision(), newest, o)
		}
	}
	return nil
}
