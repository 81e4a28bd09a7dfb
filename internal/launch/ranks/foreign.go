package ranks

import "slices"

// Frozen reports whether a rank that another process started is stopped, or has a
// stopped process in the group that it leads.
func Frozen(parent, rank int) bool {
	return slices.ContainsFunc(family(parent, rank), func(k kin) bool { return k.stopped && (k.pid == rank || k.group == rank) })
}
