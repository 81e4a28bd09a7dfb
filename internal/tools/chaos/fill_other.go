//go:build !linux

package chaos

// refuseWrites does nothing: only Linux lets one process set another's limits.
func refuseWrites(int) (repair func()) { return func() {} }
