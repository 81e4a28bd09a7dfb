package machine

import "golang.org/x/sys/unix"

// MemoryBytes returns the size of the machine's memory.
func MemoryBytes() (uint64, error) { return unix.SysctlUint64("hw.memsize") }
