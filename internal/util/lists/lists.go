// Package lists has what package slices lacks for building answers.
package lists

// Map converts each item. It never returns nil, so that JSON has a list.
func Map[From, To any](items []From, convert func(From) To) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}

// First returns at most so many items.
func First[T any](items []T, most int) []T { return items[:min(len(items), most)] }
