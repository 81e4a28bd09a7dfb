package clustertest

import (
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

// onMemberAndProxy runs a test against each place where etcd's API is served.
func onMemberAndProxy(t *testing.T, test func(t *testing.T, addr string)) {
	t.Run("member", func(t *testing.T) { test(t, startCluster(t, 1).Endpoints()[0]) })
	t.Run("proxy", func(t *testing.T) {
		addr, _ := startCluster(t, 1).startProxy("--listen")
		test(t, addr)
	})
}

func TestEtcdctl(t *testing.T) {
	t.Parallel()
	program := needs.Program(t, "etcdctl")
	onMemberAndProxy(t, func(t *testing.T, addr string) {
		command := func(line string) *exec.Cmd {
			options := []string{"--endpoints", addr, "--dial-timeout", testTimeout.String(), "--command-timeout", testTimeout.String()}
			return exec.Command(program, append(options, strings.Fields(line)...)...)
		}
		etcdctl := func(line string) string { return start(t, command(line)).succeed() }

		watch := start(t, command("watch --prefix --rev=1 --prev-kv job/"))
		lease := strings.Fields(etcdctl("lease grant 600"))[1]
		for _, step := range [][2]string{
			{"put job/a 1 --lease=" + lease, "OK\n"},
			{"put job/b 2", "OK\n"},
			{"get --prefix job/ --order=DESCEND", "job/b\n2\njob/a\n1\n"},
			{"get --prefix job/ --stream --print-value-only", "1\n2\n"},
			{"lease keep-alive --once " + lease, "lease " + lease + " keepalived with TTL(600)\n"},
			{"lease list", "found 1 leases\n" + lease + "\n"},
			{"lease revoke " + lease, "lease " + lease + " revoked\n"},
			{"get job/a --rev=2", "job/a\n1\n"},
			{"del --prefix job/", "1\n"},
			{"alarm list", ""},
		} {
			require.Equal(t, step[1], etcdctl(step[0]), step[0])
		}
		const events = "PUT\njob/a\n1\nPUT\njob/b\n2\nDELETE\njob/a\n1\njob/a\n\nDELETE\njob/b\n2\njob/b\n\n"
		eventually(t, "the watch has printed every event", func() bool { return len(watch.Stdout()) >= len(events) })
		assert.Equal(t, events, watch.Stdout())

		txn := command("txn")
		txn.Stdin = strings.NewReader("version(\"k\") = \"0\"\n\nput k first\n\nget k\n\n")
		assert.Equal(t, "SUCCESS\n\nOK\n", start(t, txn).succeed())
		assert.Equal(t, "compacted revision 5\n", etcdctl("compact 5"))
		assert.Contains(t, run(t, command("get k --rev=4")).stderr, "required revision has been compacted")
		assert.Contains(t, etcdctl("member list"), ", started, ")
		assert.Contains(t, etcdctl("endpoint status --cluster"), ", 3.7.4, ")
		assert.Contains(t, etcdctl("endpoint hashkv"), addr)
		assert.Contains(t, etcdctl("endpoint health"), "is healthy")
		assert.Contains(t, etcdctl("defrag"), "Finished defragmenting")

		for _, lines := range [][2]string{{"lock --ttl=600 name", "lock --ttl=600 name"}, {"elect name first", "elect name second"}} {
			first := start(t, command(lines[0]))
			first.waitLine(`^name/`)
			second := start(t, command(lines[1]))
			eventually(t, "both stand in line", func() bool { return strings.Count(etcdctl("get --prefix name/ --keys-only"), "name/") == 2 })
			require.Empty(t, second.Stdout(), lines[1])
			first.Signal(syscall.SIGINT)
			first.succeed()
			key := second.waitLine(`^name/.*`)[0]
			start(t, command("elect --listen name")).waitLine("^" + key)
			second.Signal(syscall.SIGINT)
			second.succeed()
		}
	})
}

func TestEtcdPythonClients(t *testing.T) {
	t.Parallel()
	for _, module := range []string{"etcd3", "etcd3gw"} {
		t.Run(module, func(t *testing.T) {
			python := needs.SystemPython(t, module)
			onMemberAndProxy(t, func(t *testing.T, addr string) {
				assert.Equal(t, "done\n", start(t, exec.Command(python, "testdata/"+module+"_ops.py", addr)).succeed())
			})
		})
	}
}

// clusterNames matches what two clusters cannot share, and the spaces that Go's
// protobuf library scatters over its JSON and its errors.
var clusterNames = regexp.MustCompile(`"(cluster_id|member_id|raft_term)": ?"\d+"|[ \x{a0}]`)

func TestEtcdAndMusterAnswerCurlAlike(t *testing.T) {
	t.Parallel()
	curl := needs.Program(t, "curl")
	const leader = `{"name":"ZQ==","key":"ZS8xZg==","rev":"9","lease":"31"}`
	// In base64, a is YQ==, e is ZQ==, l is bA==, and l/1f is bC8xZg==.
	// Each is a path and a body. Where a difference is intended, etcd's words and muster's follow.
	requests := [][4]string{
		{"/version"}, {"/livez"}, {"/readyz"}, {"/v3/kv/range"}, {"/v3alpha/kv/range", `{}`}, {"/v3/nothing", `{}`},
		{"/v3/kv/put", `{"key":"YQ==","value":"MQ=="}`},
		{"/v3beta/kv/put", `{"key":"YQ==","value":"Mg==","prevKv":true,"unknown":1}`},
		{"/v3/kv/range", `{"key":"AA==","range_end":"AA==","limit":5,"sort_order":"DESCEND","sortTarget":3}`},
		{"/v3/kv/range", `{"key":"YQ==","revision":"99"}`},
		{"/v3/kv/range", `{}`},
		{"/v3/kv/range", `{"key":"not base64!"}`},
		{"/v3/kv/range", `{"key":`},
		{"/v3/kv/txn", `{"compare":[{"key":"YQ==","target":"VERSION","version":"7"}],"failure":[{"request_range":{"key":"YQ=="}}]}`},
		{"/v3/kv/deleterange", `{"key":"YQ==","prev_kv":true}`},
		{"/v3/kv/compaction", `{"revision":3}`},
		{"/v3/lease/grant", `{"ID":31,"TTL":600}`},
		{"/v3/lease/keepalive", `{"ID":31}{"ID":32}`},
		{"/v3/kv/lease/timetolive", `{"ID":32}`},
		{"/v3/lease/leases", `{}`},
		{"/v3/kv/lease/revoke", `{"ID":32}`},
		{"/v3/kv/put", `{"key":"YQ==","lease":31}`},
		{"/v3/maintenance/alarm", `{}`},
		{"/v3/maintenance/defragment", `{}`},
		{"/v3/auth/status", `{}`},
		{"/v3/auth/authenticate", `{"name":"root","password":"unused"}`},
		{"/v3/lock/lock", `{"name":"bA==","lease":31}`},
		{"/v3/lock/lock", `{"name":"bA==","lease":31}`},
		{"/v3/lock/lock", `{"name":"bA==","lease":32}`, `2,"message":"etcdserver:requestedleasenotfound"}500`, `5,"message":"etcdserver:requestedleasenotfound"}404`},
		{"/v3/lock/lock", `{"name":7}`},
		{"/v3/lock/unlock", `{"key":"bC8xZg=="}`},
		{"/v3/lock/unlock", `{}`, `2,"message":"etcdserver:keyisnotprovided"}500`, `3,"message":"etcdserver:keyisnotprovided"}400`},
		{"/v3/kv/deleterange", `{"key":"YQ=="}`},
		{"/v3/election/leader", `{"name":"ZQ=="}`},
		{"/v3/election/campaign", `{"name":"ZQ==","lease":31,"value":"MQ=="}`},
		{"/v3/election/campaign", `{"name":"ZQ==","lease":31,"value":"Mg=="}`, `"revision":"9"`, `"revision":"10"`},
		{"/v3/election/proclaim", `{"leader":` + leader + `,"value":"Mw=="}`},
		{"/v3/election/proclaim", `{}`},
		{"/v3/election/leader", `{"name":"ZQ=="}`},
		{"/v3/election/observe", `{"name":"ZQ=="}`},
		{"/v3/election/resign", `{"leader":` + leader + `}`},
		{"/v3/election/resign", `{"leader":` + leader + `}`},
		{"/v3/election/proclaim", `{"leader":` + leader + `}`},
		{"/v3/watch", `{"create_request":{"key":"YQ==","start_revision":4}}`},
	}
	endless := map[string]int{"/v3/election/observe": 1, "/v3/watch": 2} // the lines to wait for
	ask := func(t *testing.T, addr, path, body string) string {
		cmd := exec.Command(curl, "--silent", "--no-buffer", "--noproxy", "*", "--write-out", " %{http_code} %{content_type}", "http://"+addr+path)
		if body != "" {
			cmd.Args = append(cmd.Args, "--data", body)
		}
		asked := start(t, cmd)
		defer asked.Kill()
		if lines := endless[path]; lines > 0 {
			eventually(t, path+" has answered", func() bool { return strings.Count(asked.Stdout(), "\n") >= lines })
		} else {
			asked.succeed()
		}
		return clusterNames.ReplaceAllString(asked.Stdout(), "$1")
	}
	var want []string
	reference := startReferenceEtcd(t)
	for _, r := range requests {
		want = append(want, strings.Replace(ask(t, reference, r[0], r[1]), r[2], r[3], 1))
	}
	onMemberAndProxy(t, func(t *testing.T, addr string) {
		for i, r := range requests {
			assert.Equal(t, want[i], ask(t, addr, r[0], r[1]), "%s %s", r[0], r[1])
		}
	})
}
