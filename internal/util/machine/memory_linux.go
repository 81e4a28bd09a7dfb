package machine

import "golang.org/x/sys/unix"

// MemoryBytes returns the size of the machine's memory.
func MemoryBytes() (uint64, error) {
	var info unix.Sysinfo_t
	err := unix.Sysinfo(&info)
	return uint64(info.Totalram) * uint64(info.Unit), err //nolint:unconvert // it has 32 bits on some processors
}
