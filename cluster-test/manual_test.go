package clustertest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
)

// operator types the manual's commands into shells on hosts of their own: a to
// f, which the manual calls 10.0.0.1 to 10.0.0.6, and admin. What the manual
// says in prose is for the test to do.
//
//   - A line "# on a, b and c" says where the commands below it are typed, on
//     one host after the other. A block begins on admin.
//   - On each host $NAME and $IP are its own. Variables last from block to block,
//     and those set on admin are set everywhere.
//   - Each host has its own /var/lib, /etc/muster and /etc/systemd. The working
//     directory is shared, which stands in for copying files between hosts.
//   - "muster serve", "proxy" and "agent" stay running while the block goes on.
//   - Any other command must succeed: in the end, if it is "muster status" or
//     has a comment with the word "until", and otherwise at once.
type operator struct {
	t       *testing.T
	dir     string
	hosts   map[string]*testbed.Host
	members map[string]daemon
	// unread has the blocks that are left of each procedure begun.
	unread map[string][]string
}

// daemon is the latest "muster serve" of a host.
type daemon struct {
	*process
	command string
}

const adminHost = "admin"

var (
	hostsLine = regexp.MustCompile(`(?m)^# on (\w+(?:(?:, | and )\w+)*)(?:[:,].*)?\n`)
	// These two match a whole command, with its continuation lines.
	daemonCommand  = regexp.MustCompile(`(?m)^(?:\w+=\S* )*muster (serve|proxy|agent)\b(?:.*\\\n)*.*`)
	retriedCommand = regexp.MustCompile(`(?m)^(?:muster status\b(?:.*\\\n)*|(?:.*\\\n)*[^#\n]+ # .*\buntil\b).*`)
	hostPath       = regexp.MustCompile(`/var/lib/|/etc/muster\b|/etc/systemd/`)
)

func newOperator(t *testing.T) *operator {
	t.Helper()
	needs.Program(t, "bash")
	o := &operator{t, t.TempDir(), map[string]*testbed.Host{}, map[string]daemon{}, map[string][]string{}}
	require.NoError(t, os.Mkdir(o.workDir(), 0o700))
	for _, host := range startHosts(t, "a", "b", "c", "d", "e", "f", adminHost) {
		o.hosts[host.Name] = host
		for _, dir := range []string{"/var/lib/", "/etc/muster"} {
			require.NoError(t, os.MkdirAll(o.localize(host.Name, dir), 0o700))
		}
		require.NoError(t, os.WriteFile(o.variablesFile(host.Name), nil, 0o600))
	}
	t.Cleanup(func() {
		for heading, blocks := range o.unread {
			assert.True(t, t.Failed() || len(blocks) == 0, "the test left %q unfinished", heading)
		}
	})
	return o
}

func (o *operator) workDir() string { return filepath.Join(o.dir, "work") }

func (o *operator) variablesFile(host string) string { return filepath.Join(o.dir, host+".sh") }

// localize turns the manual's addresses and paths into those of a host.
func (o *operator) localize(host, text string) string {
	text = strings.ReplaceAll(text, "10.0.0.", strings.TrimSuffix(o.hosts["a"].IP, "1"))
	return hostPath.ReplaceAllString(text, filepath.Join(o.dir, host)+"$0")
}

// follow types what is left of the procedure under a heading, and returns all that it printed.
func (o *operator) follow(heading string) string {
	o.t.Helper()
	printed := o.step(heading)
	for len(o.unread[heading]) > 0 {
		printed += o.step(heading)
	}
	return printed
}

// step types the next block under a heading, and returns all that it printed.
func (o *operator) step(heading string) string {
	o.t.Helper()
	if len(o.unread[heading]) == 0 {
		o.unread[heading] = procedures(o.t)[heading]
		require.NotEmpty(o.t, o.unread[heading], "the manual has no commands under %q", heading)
	}
	block := o.unread[heading][0]
	o.unread[heading] = o.unread[heading][1:]

	var printed strings.Builder
	named := append([]string{adminHost}, allMatches(hostsLine.String(), block)...)
	for i, commands := range hostsLine.Split(block, -1) {
		for host := range strings.SplitSeq(strings.ReplaceAll(named[i], " and ", ", "), ", ") {
			printed.WriteString(o.on(host, commands))
		}
	}
	return printed.String()
}

// on types commands on a host as if the manual had them, and returns all that they printed.
func (o *operator) on(host, commands string) string {
	o.t.Helper()
	if strings.TrimSpace(commands) == "" {
		return ""
	}
	if at := daemonCommand.FindStringIndex(commands); at != nil {
		printed := o.on(host, commands[:at[0]])
		o.startDaemon(host, commands[at[0]:at[1]])
		return printed + o.on(host, commands[at[1]:])
	}
	if at := retriedCommand.FindStringIndex(commands); at != nil {
		printed, command := o.on(host, commands[:at[0]]), commands[at[0]:at[1]]
		const retry = "until {\n%s\n} >%[2]s 2>&1; do cat %[2]s >&2; sleep 0.1; done; cat %[2]s"
		ended := o.try(host, fmt.Sprintf(retry, command, filepath.Join(o.dir, "attempt")))
		require.Zero(o.t, ended.status, "on %s:\n%s\n%s", host, command, ended.stderr)
		return printed + ended.stdout + o.on(host, commands[at[1]:])
	}
	ended := o.try(host, commands)
	require.Zero(o.t, ended.status, "on %s:\n%s\n%s", host, commands, ended.stderr)
	return ended.stdout + ended.stderr
}

// try runs commands on a host to their end, which may be a failure.
func (o *operator) try(host, commands string) outcome {
	o.t.Helper()
	// Bash's own read-only and numeric variables cannot be set again.
	const keepVariables = "\nexport -n NAME IP; export -p | grep -v '^declare -[a-z]*[ri]' >"
	return run(o.t, o.shell(host, commands+keepVariables+o.variablesFile(host)))
}

func (o *operator) shell(host, commands string) *exec.Cmd {
	o.t.Helper()
	h := o.hosts[host]
	require.NotNil(o.t, h, "there is no host %q", host)
	cmd := h.Command("bash", "-aeuo", "pipefail", "-c",
		". "+o.variablesFile(host)+"; . "+o.variablesFile(adminHost)+"\n"+o.localize(host, commands))
	cmd.Dir = o.workDir()
	return withEnv(cmd, "NAME="+host, "IP="+h.IP, "PWD="+cmd.Dir, "PATH="+filepath.Dir(binary(o.t))+":"+os.Getenv("PATH"))
}

func (o *operator) startDaemon(host, command string) {
	o.t.Helper()
	started := start(o.t, o.shell(host, "exec env "+command))
	if daemonCommand.FindStringSubmatch(command)[1] == "serve" {
		o.members[host] = daemon{started, command}
		started.waitLine("member started")
	}
}

// stop sends the members on these hosts SIGTERM, and requires a clean exit.
func (o *operator) stop(hosts ...string) {
	o.t.Helper()
	for _, host := range hosts {
		o.members[host].Signal(syscall.SIGTERM)
		o.members[host].succeed()
	}
}

// restart runs the latest "muster serve" of each host again.
func (o *operator) restart(hosts ...string) {
	o.t.Helper()
	for _, host := range hosts {
		o.startDaemon(host, o.members[host].command)
	}
}

// destroy kills the members on these hosts, and wipes their disks.
func (o *operator) destroy(hosts ...string) {
	o.t.Helper()
	for _, host := range hosts {
		o.members[host].Kill()
		require.NoError(o.t, os.RemoveAll(o.localize(host, "/var/lib/muster")))
	}
}
