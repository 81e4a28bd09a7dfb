package otheruser

import (
	"context"
	"net"
	"runtime"

	"golang.org/x/sys/unix"
)

// dial uses that a socket belongs to the file system user of the thread that makes it.
func dial(ctx context.Context, address string) (net.Conn, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Setfsuid(UID); err != nil {
		return nil, err
	}
	defer func() { _ = unix.Setfsuid(0) }() // root may always return
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}
