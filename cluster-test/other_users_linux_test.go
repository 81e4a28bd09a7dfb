package clustertest

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/testkit/needs"
)

// withoutSockDiag, as its first argument, has this binary run the rest as a command that is denied sock_diag.
const withoutSockDiag = "without-sock-diag"

func init() {
	if len(os.Args) > 2 && os.Args[1] == withoutSockDiag {
		panic(execWithoutSockDiag(os.Args[2:]))
	}
}

func execWithoutSockDiag(command []string) error {
	runtime.LockOSThread() // the filter is the thread's
	const (
		load, equals, answer   = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET | unix.BPF_K
		call, family, protocol = 0, 16, 32 // in seccomp_data, on a little-endian machine
	)
	filter := []unix.SockFilter{
		{Code: load, K: call},
		{Code: equals, K: unix.SYS_SOCKET, Jf: 5},
		{Code: load, K: family},
		{Code: equals, K: unix.AF_NETLINK, Jf: 3},
		{Code: load, K: protocol},
		{Code: equals, K: unix.NETLINK_SOCK_DIAG, Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT)},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := syscall.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(program)))
	if errno != 0 {
		return errno
	}
	return syscall.Exec(command[0], command, os.Environ())
}

func TestWhereSocketsHaveNoOwnerOnlyOwnerOnlyRefusesToStart(t *testing.T) {
	t.Parallel()
	needs.Root(t)
	const notice = "other users of this machine cannot be kept out"
	self, err := os.Executable()
	require.NoError(t, err)
	prefix := []string{
		withoutSockDiag, needs.Program(t, "unshare"), "--mount",
		"sh", "-c", `mount -t proc -o subset=pid proc /proc && exec "$@"`, "sh", binary(t),
	}
	blind := func(args ...string) *process {
		cmd := exec.Command(self, append(prefix, args...)...)
		cmd.Dir = t.TempDir()
		return start(t, withEnv(cmd, "TMPDIR="+cmd.Dir))
	}
	serve := []string{"serve", "--listen-client-urls=http://127.0.0.1:0", "--listen-peer-urls=http://127.0.0.1:0"}
	refused := blind(append(serve, "--owner-only")...).wait()
	assert.Equal(t, 2, refused.status)
	assert.Contains(t, refused.stderr, notice)

	launcher, chaos := blind("run", "--", "true"), blind("chaos", "--", "true")
	launcher.succeed()
	assert.Regexp(t, `pass +every add counts once`, chaos.wait().stdout) // it ends before any fault

	dev := blind("dev", "--port=0", "--no-agent")
	start(t, muster(t, "set", "muster/jobs/k", "v", "--endpoints", dev.waitLine(`MUSTER_ENDPOINTS=(\S+)`)[1])).succeed()
	dev.Signal(syscall.SIGINT)
	dev.succeed()

	member := blind(serve...)
	endpoint := member.waitLine(`endpoints=(\S+) `)[1]
	proxy := blind("proxy", "--listen=127.0.0.1:0", "--endpoints", endpoint)
	for _, address := range []string{endpoint, proxy.proxyAddr()} {
		_, err := clientv3To(t, address).Put(testContext(t), "muster/jobs/k", "v")
		require.NoError(t, err)
	}
	for _, p := range []*process{launcher, chaos, dev, member, proxy} {
		assert.Equal(t, 1, strings.Count(p.Stderr(), notice), p.Stderr())
	}
}
