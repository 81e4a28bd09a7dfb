package cli

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestImportRefusesBadFlagsWithoutShowingAPassword(t *testing.T) {
	t.Setenv("MUSTER_FROM_PASSWORD", "")
	for message, args := range map[string][]string{
		"with --from":               {},
		"neither HOST:PORT":         {"--from=localhost"},
		"read a command line":       {"--from=http://root:hush@127.0.0.1:1"},
		"--from-password-file or":   {"--from=127.0.0.1:1", "--from-user=root:hush"},
		"needs a password":          {"--from=127.0.0.1:1", "--from-user=root"},
		"asks for TLS":              {"--from=http://127.0.0.1:1", "--from-cacert=ca.pem"},
		"no PEM block":              {"--from=127.0.0.1:1", "--from-cacert=root.go"},
		"a certificate and its key": {"--from=127.0.0.1:1", "--from-cert=root.go"},
		"unknown flag: --prefix":    {"--from=127.0.0.1:1", "--prefix=p"},
	} {
		run := invoke(t, "", append([]string{"import"}, args...)...)
		run.fails(t, clikit.ExitBadInput, message)
		assert.NotContains(t, run.stderr.String(), "hush")
	}
}

// The source here is a member, which speaks etcd's API. cluster-test has the real etcd.
func TestImportCopiesOnceAndSaysWhat(t *testing.T) {
	t.Parallel()
	source := membertest.Start(t, 1)
	from, to := source.Endpoints()[0], commandsFor(t, membertest.Start(t, 1).Endpoints())
	to("import", "--from", from).prints(t, "imported and checked revision 1: 0 keys (0 B), 0 leases\n")

	commandsFor(t, source.Endpoints())("set", "k", "v").prints(t, "")
	to("import", "--json", "--from", from).prints(t,
		`{"revision":2,"keys":1,"bytes":2,"leases":0,"source_revision":2}`+"\n")
	to("get", "k").prints(t, "v\n")
	to("import", "--from", from).fails(t, clikit.ExitBadInput, "the cluster is not empty")

	password := filepath.Join(t.TempDir(), "password")
	require.NoError(t, os.WriteFile(password, []byte("hush"), 0o600))
	to("import", "--from", from, "--from-user=root", "--from-password-file", password).fails(t, clikit.ExitBadInput,
		"access control is not copied")

	source.Stop(0)
	to("import", "--from", from, "--timeout=300ms").fails(t, clikit.ExitNoCluster, "etcd does not answer at "+from)
}
