package testbed_test

import (
	"context"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
)

// TestMain lets the test binary stand in for the children that the tests need.
func TestMain(m *testing.M) {
	switch os.Getenv("TESTBED_ROLE") {
	case "echo":
		listener := must(net.Listen("tcp", ":7"))
		must(os.Stdout.WriteString("listening\n"))
		conn := must(listener.Accept())
		must(io.Copy(conn, conn))
	case "parent":
		child := must(testbed.StartProcess(exec.Command("sleep", "600"), os.DevNull, os.DevNull))
		must(os.Stdout.WriteString("child " + strconv.Itoa(child.PID()) + "\n"))
		must(child.Wait(context.Background()))
	default:
		m.Run()
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func start(t *testing.T, cmd *exec.Cmd, role string) *testbed.Process {
	cmd.Env = append(os.Environ(), "TESTBED_ROLE="+role)
	log := filepath.Join(t.TempDir(), "log")
	process, err := testbed.StartProcess(cmd, log, log)
	require.NoError(t, err)
	t.Cleanup(process.Kill)
	return process
}

func newHosts(t *testing.T, names ...string) []*testbed.Host {
	needs.Namespaces(t)
	network, err := testbed.NewNetwork(t.TempDir(), names...)
	require.NoError(t, err)
	t.Cleanup(network.Close)
	return network.Hosts
}

func TestWaitLineFailsOnceTheProcessHasEnded(t *testing.T) {
	process := start(t, exec.Command("sh", "-c", "echo ready on 7; exit 3"), "")
	match, err := process.WaitLine(t.Context(), regexp.MustCompile(`^ready on (\d+)$`))
	require.NoError(t, err)
	assert.Equal(t, "7", match[1])
	_, err = process.WaitLine(t.Context(), regexp.MustCompile("never"))
	require.ErrorContains(t, err, "exit status 3")
	assert.Equal(t, 3, must(process.Wait(t.Context())))
}

func TestChildDiesWithItsParent(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux")
	}
	parent := start(t, exec.Command(must(os.Executable())), "parent")
	child := must(parent.WaitLine(t.Context(), regexp.MustCompile(`^child (\d+)`)))[1]
	parent.Signal(syscall.SIGKILL)
	assert.Equal(t, 137, must(parent.Wait(t.Context())))
	assert.Eventually(t, func() bool {
		stat, err := os.ReadFile("/proc/" + child + "/stat")
		return err != nil || strings.Contains(string(stat), ") Z ")
	}, time.Minute, 10*time.Millisecond)
}

func TestHostHasItsOwnIdentityAndNoWayOut(t *testing.T) {
	hosts := newHosts(t, "alpha", "beta")
	dir := must(filepath.EvalSymlinks(t.TempDir()))
	output := func(program string, args ...string) string {
		cmd := hosts[0].Command(program, args...)
		cmd.Dir = dir
		return strings.TrimSpace(string(must(cmd.Output())))
	}
	assert.Equal(t, "alpha", output("hostname"))
	assert.Equal(t, dir, output("pwd"))
	assert.Contains(t, output("cat", "/etc/hosts"), hosts[1].IP+" beta")
	assert.Regexp(t, `^10\.77\.0\.0/24 dev eth0 [^\n]*$`, output("ip", "route"))

	require.NoError(t, hosts[0].SetEtcHosts("127.0.1.1 alpha\n"))
	assert.Contains(t, output("cat", "/etc/hosts"), "127.0.1.1 alpha")
	assert.NotContains(t, string(must(os.ReadFile("/etc/hosts"))), "127.0.1.1 alpha")
}

func TestUnplugClosesNothing(t *testing.T) {
	hosts := newHosts(t, "server", "client")
	server := start(t, hosts[0].Command(must(os.Executable())), "echo")
	must(server.WaitLine(t.Context(), regexp.MustCompile("listening")))
	conn := must(hosts[1].Dial(t.Context(), hosts[0].IP+":7"))
	defer conn.Close()
	assert.Contains(t, conn.LocalAddr().String(), hosts[1].IP+":")

	require.NoError(t, hosts[0].Unplug())
	must(conn.Write([]byte("x")))
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(300*time.Millisecond)))
	_, err := conn.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	require.NoError(t, hosts[0].Plug())
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(time.Minute)))
	assert.Equal(t, 1, must(conn.Read(make([]byte, 1))))
}
