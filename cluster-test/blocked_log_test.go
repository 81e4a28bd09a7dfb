package clustertest

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/tools/testbed"
)

// logPipe is a named pipe whose reader stands for a log shipper.
type logPipe struct {
	t      *testing.T
	path   string
	reader *os.File
}

func newLogPipe(t *testing.T) *logPipe {
	t.Helper()
	p := &logPipe{t: t, path: filepath.Join(t.TempDir(), "log")}
	require.NoError(t, syscall.Mkfifo(p.path, 0o600))
	p.open()
	t.Cleanup(func() { _ = p.reader.Close() })
	return p
}

func (p *logPipe) open() {
	var err error
	p.reader, err = os.OpenFile(p.path, os.O_RDWR, 0)
	require.NoError(p.t, err)
}

// fill leaves no room for another byte.
func (p *logPipe) fill() {
	fd, err := syscall.Open(p.path, syscall.O_WRONLY|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	require.NoError(p.t, err)
	defer syscall.Close(fd)
	for !errors.Is(err, syscall.EAGAIN) {
		require.NoError(p.t, err)
		_, err = syscall.Write(fd, []byte("\n"))
	}
}

// waitLine reads the pipe up to a line that matches the regular expression.
func (p *logPipe) waitLine(pattern string) {
	p.t.Helper()
	require.NoError(p.t, p.reader.SetReadDeadline(time.Now().Add(testTimeout)))
	wanted, lines := regexp.MustCompile(pattern), bufio.NewScanner(p.reader)
	for !wanted.MatchString(lines.Text()) {
		require.True(p.t, lines.Scan(), "no line matches %q: %v", pattern, lines.Err())
	}
}

// asStderrOf returns cmd with its stderr sent to the pipe.
func (p *logPipe) asStderrOf(cmd *exec.Cmd) *exec.Cmd {
	redirected := exec.Command("sh", append([]string{"-c", `exec "$@" 2>"$0"`, p.path}, cmd.Args...)...)
	redirected.Env = cmd.Env
	return redirected
}

func TestAClusterFailsOverAndStopsWhileNobodyReadsItsLogs(t *testing.T) {
	t.Parallel()
	c, stderr, file := startCluster(t, 3), newLogPipe(t), newLogPipe(t)
	c.KillAll()
	stderr.fill()
	file.fill()
	members, healthy := map[*testbed.Member]*process{}, filepath.Join(t.TempDir(), "log")
	for _, m := range c.Members {
		cmd := m.Command()
		cmd.Args = append(cmd.Args, "--log-level=trace", "--log-outputs=stderr,"+file.path+","+healthy)
		members[m] = start(t, stderr.asStderrOf(cmd))
	}
	addr := freeAddr(t)
	proxy := start(t, stderr.asStderrOf(c.muster("proxy", "--listen", addr)))
	client := clientv3To(t, addr)
	_, err := client.Put(testContext(t), "k", "before")
	require.NoError(t, err)

	var leader *testbed.Member
	eventually(t, "a member leads", func() bool {
		for _, m := range c.Members {
			if status, err := clientv3To(t, m.Endpoint).Status(testContext(t), m.Endpoint); err == nil && status.Leader == status.Header.MemberId {
				leader = m
			}
		}
		return leader != nil
	})
	members[leader].Kill()
	_, err = client.Put(testContext(t), "k", "after")
	require.NoError(t, err)

	survivors := c.Others(leader)
	for _, p := range []*process{proxy, members[survivors[0]]} {
		p.Signal(syscall.SIGTERM)
		p.succeed()
	}
	text, err := os.ReadFile(healthy)
	require.NoError(t, err)
	assert.Contains(t, string(text), "stopping", "a stalled output silences no other")

	// What waited is written once the pipe is read, to the last line before the exit.
	stderr.waitLine("member started")
	members[survivors[1]].Signal(syscall.SIGTERM)
	stderr.waitLine("stopping")
	members[survivors[1]].succeed()
}

func TestAFailingMemberExitsAlthoughItsStderrIsFull(t *testing.T) {
	t.Parallel()
	stderr := newLogPipe(t)
	stderr.fill()
	assert.Equal(t, 2, run(t, stderr.asStderrOf(muster(t, "serve", "--log-format=verse"))).status)
}

func TestAMemberOutlivesItsLogsReaderAndCountsTheLinesLost(t *testing.T) {
	t.Parallel()
	stderr, addr := newLogPipe(t), freeAddr(t)
	member := start(t, stderr.asStderrOf(muster(t, "serve", "--data-dir", t.TempDir(), "--log-format=json", "--max-leases=1",
		"--listen-client-urls=http://"+addr, "--listen-peer-urls=http://127.0.0.1:0")))
	stderr.waitLine("listening for clients")
	require.NoError(t, stderr.reader.Close())

	// The member logs the refusal of the second lease.
	client := clientv3To(t, addr)
	_, err := client.Grant(testContext(t), 600)
	require.NoError(t, err)
	_, err = client.Grant(testContext(t), 600)
	require.ErrorContains(t, err, "too many requests")
	eventually(t, "a line is counted", func() bool { return !strings.Contains(scrape(t, addr), "\nmuster_log_lines_dropped_total 0\n") })

	stderr.open()
	member.Signal(syscall.SIGTERM)
	stderr.waitLine(`^\{.*"dropped log lines.*"lines":[1-9]`)
	member.succeed()
}
