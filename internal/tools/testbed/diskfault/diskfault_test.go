package diskfault

import (
	"errors"
	"net"
	"os/exec"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOrdersComeOnlyThroughAnInheritedSocketPair(t *testing.T) {
	conn, err := Inherited()
	require.NoError(t, err)
	require.Nil(t, conn)

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	dialled, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	defer dialled.Close()
	file, err := dialled.(*net.TCPConn).File()
	require.NoError(t, err)
	defer file.Close()
	for _, value := range []string{strconv.Itoa(int(file.Fd())), "yes", "-1", "99999"} {
		t.Setenv(variable, value)
		_, err := Inherited()
		require.ErrorContains(t, err, "does not name an inherited socket pair")
	}
}

func TestOrderIsAnsweredWithItsOutcome(t *testing.T) {
	cmd := &exec.Cmd{}
	remote, err := Attach(cmd)
	require.NoError(t, err)
	defer remote.Close()
	fd, err := syscall.Dup(int(cmd.ExtraFiles[0].Fd()))
	require.NoError(t, err)
	remote.Started()
	t.Setenv(variable, strconv.Itoa(fd))
	conn, err := Inherited()
	require.NoError(t, err)
	go Obey(conn, func(order Order) error {
		if order == Snapshot {
			return errors.New("no room\nat all")
		}
		return nil
	})

	require.NoError(t, remote.Give(t.Context(), Stall))
	require.ErrorContains(t, remote.Give(t.Context(), Snapshot), "no room; at all")
	require.NoError(t, conn.Close())
	require.Error(t, remote.Give(t.Context(), Repair))
}
