// Package lists has slice helpers for building responses.
package lists

// Map converts each item. It never returns nil, so the result is encoded in JSON as a list.
func Map[From, To any](items []From, convert func(From) To) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}

// First returns the first n items, or all of them if there are fewer.
func First[T any](items []T, n int) []T { return items[:min(len(items), n)] }
