// Package diskfault breaks a member's disk on order, and carries those orders from
// the process that started the member.
//
// They travel over a socket pair, one end of which the member inherits. It has
// no address, so nothing else can reach it, and a member that was not given one
// has no way to be given an order.
package diskfault

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// variable names the inherited descriptor.
const variable = "MUSTER_DISK_FAULT_FD"

// Order is one line to the member, which repeats it once it has been carried out.
type Order string

// A fault lasts until Repair, or the end of the process.
const (
	// Stall makes every sync wait.
	Stall Order = "stall"
	// Fill makes every write fail with ENOSPC.
	Fill Order = "fill"
	// SkipSyncs makes the disk lie. It is a planted bug, for testing checkers.
	SkipSyncs Order = "skip-syncs"
	// Repair lifts the faults above.
	Repair Order = "mend"

	// LoseUnsynced halts the disk for good, during a sync if one comes soon, and
	// takes back what was written but not synced.
	LoseUnsynced Order = "lose-unsynced"
	// TearUnsynced is LoseUnsynced for a random half of the sectors.
	TearUnsynced Order = "tear-unsynced"

	// HaltSaving halts the disk when the member's next snapshot is half written.
	HaltSaving Order = "halt-saving"
	// HaltInstalling is HaltSaving for a snapshot that the leader sends.
	HaltInstalling Order = "halt-installing"
	// HaltInstalled halts it when that snapshot is whole, and the log not yet emptied.
	HaltInstalled Order = "halt-installed"
	// AwaitHalt is carried out once the disk has halted.
	AwaitHalt Order = "await-halt"

	// Snapshot saves a snapshot and keeps as little of the log as the member ever does.
	Snapshot Order = "snapshot"
)

// Remote gives orders to one process.
type Remote struct {
	conn     net.Conn
	childEnd *os.File

	mu      sync.Mutex
	replies *bufio.Reader
}

// Attach makes cmd, which must have its Env set, take orders from the Remote.
// Call Started once it has started, or failed to.
func Attach(cmd *exec.Cmd) (*Remote, error) {
	syscall.ForkLock.RLock()
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(pair[0])
		syscall.CloseOnExec(pair[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, fmt.Errorf("make a socket pair: %w", err)
	}
	childEnd := os.NewFile(uintptr(pair[1]), variable)
	conn, err := adopt(pair[0])
	if err != nil {
		return nil, errors.Join(err, childEnd.Close())
	}
	const firstExtraFile = 3
	cmd.Env = append(cmd.Env, fmt.Sprintf("%s=%d", variable, firstExtraFile+len(cmd.ExtraFiles)))
	cmd.ExtraFiles = append(cmd.ExtraFiles, childEnd)
	return &Remote{conn: conn, childEnd: childEnd, replies: bufio.NewReader(conn)}, nil
}

func adopt(fd int) (net.Conn, error) {
	file := os.NewFile(uintptr(fd), variable)
	defer file.Close()
	return net.FileConn(file)
}

// Started lets go of the child's end, so that its exit can be seen.
func (r *Remote) Started() { _ = r.childEnd.Close() }

// Close hangs up.
func (r *Remote) Close() { _ = r.conn.Close() }

// Send gives an order that may never be carried out to the end.
func (r *Remote) Send(order Order) error {
	_, err := fmt.Fprintln(r.conn, order)
	return err
}

// Give sends an order and waits until it has been carried out.
func (r *Remote) Give(ctx context.Context, order Order) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	_ = r.conn.SetReadDeadline(time.Time{})
	defer context.AfterFunc(ctx, func() { _ = r.conn.SetReadDeadline(time.Now()) })()
	err := r.Send(order)
	for err == nil {
		var line string
		line, err = r.replies.ReadString('\n')
		// Other lines answer orders that were given up on.
		if answered, failure, failed := strings.Cut(strings.TrimSpace(line), ": "); answered == string(order) {
			if !failed {
				return nil
			}
			err = errors.New(failure)
		}
	}
	return fmt.Errorf("disk fault %q: %w", order, err)
}

// Inherited returns this process's end of the pair, or nil if it has none. Only
// the first caller gets it.
func Inherited() (net.Conn, error) {
	text := os.Getenv(variable)
	if text == "" {
		return nil, nil
	}
	_ = os.Unsetenv(variable)
	fd, err := strconv.Atoi(text)
	if err != nil || !isSocketPair(fd) {
		return nil, fmt.Errorf("%s=%s does not name an inherited socket pair; "+
			"unset it, since only muster chaos has a use for it", variable, text)
	}
	return adopt(fd)
}

// isSocketPair is false of any socket that has an address at either end.
func isSocketPair(fd int) bool {
	for _, end := range []func(int) (syscall.Sockaddr, error){syscall.Getsockname, syscall.Getpeername} {
		addr, _ := end(fd)
		// Go shows Linux's empty name as "@".
		if unix, ok := addr.(*syscall.SockaddrUnix); !ok || (unix.Name != "" && unix.Name != "@") {
			return false
		}
	}
	return true
}

// Obey carries out orders until conn closes, each on a goroutine of its own.
func Obey(conn net.Conn, carryOut func(Order) error) {
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		reply := lines.Text()
		go func() {
			if err := carryOut(Order(reply)); err != nil {
				reply += ": " + strings.ReplaceAll(err.Error(), "\n", "; ")
			}
			_, _ = fmt.Fprintln(conn, reply)
		}()
	}
}
