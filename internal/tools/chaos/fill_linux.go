package chaos

import "golang.org/x/sys/unix"

// refuseWrites stands in for a full disk without root: a process can then make no file grow, until repair.
func refuseWrites(pid int) (repair func()) {
	var was unix.Rlimit
	if unix.Prlimit(pid, unix.RLIMIT_FSIZE, nil, &was) != nil { // it has ended
		return func() {}
	}
	_ = unix.Prlimit(pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Max: was.Max}, nil)
	return func() { _ = unix.Prlimit(pid, unix.RLIMIT_FSIZE, &was, nil) }
}
