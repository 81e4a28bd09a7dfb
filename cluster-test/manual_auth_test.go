package clustertest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

func TestManualAccessControl(t *testing.T) {
	t.Parallel()
	needs.Program(t, "openssl")
	needs.Program(t, "etcdctl")
	python := needs.Program(t, "python3")
	o := newOperator(t)
	o.follow("Running a cluster")
	o.step("Turning on TLS")
	o.stop("a", "b", "c")
	o.follow("Turning on TLS")
	printed := o.follow("Turning on access control")
	assert.Contains(t, printed, "vision/*")
	assert.Contains(t, printed, "hello from vision")

	refused := func(commands, why string) {
		t.Helper()
		ended := o.try(adminHost, commands)
		assert.NotZero(t, ended.status, commands)
		assert.Contains(t, ended.stderr, why, commands)
	}
	const ana, etcdctl = "MUSTER_USER=ana MUSTER_PASSWORD_FILE=ana.password ", "etcdctl --endpoints https://10.0.0.2:2379 --cacert trusted.pem --cert admin.pem --key admin-key.pem "
	refused(ana+"muster get speech/k", `user "ana" may not read "speech/k"`)
	refused(ana+"muster user list", `needs the role "root"`)
	refused(ana+"muster run --prefix speech --nnodes 1 --rdzv-id job -- true", "permission denied")
	refused("MUSTER_PASSWORD=wrong muster run --user ana --nnodes 1 --rdzv-id vision -- true", "password is wrong")
	refused("MUSTER_PASSWORD=wrong muster register --user ana vision/k v -- true", "password is wrong")
	refused("muster get k --user ana:secret", "give only the name")
	refused("muster get k --cert b.pem --key b-key.pem", `names "b", and there is no such user`)
	refused(etcdctl+"--user ana:$(cat ana.password) put speech/k v", "permission denied")
	assert.Contains(t, o.on(adminHost, etcdctl+"--user ana:$(cat ana.password) get vision/greeting"), "hello from vision")
	assert.Contains(t, o.on(adminHost, etcdctl+"role get vision"), "prefix vision/")
	o.on(adminHost, etcdctl+"user add bob:bobs-secret;"+etcdctl+"user grant-role bob vision; MUSTER_PASSWORD=bobs-secret muster get vision/greeting --user bob")

	// Children are their launcher's user, and not the one that the certificate names.
	const child = ` --user ana --password-file ana.password -- sh -c 'cd /; muster set vision/child ran; ! muster set speech/child ran'`
	o.on(adminHost, "muster run --prefix vision --nnodes 1 --rdzv-id job"+child+"; muster register vision/worker here"+child)
	const script = `from muster_rdzv.areal import MusterNameRecordRepository as R
r = R(); r.add("%s/python", "was here"); print(r.get("%[1]s/python"))`
	source, err := filepath.Abs(moduleRoot + "/python/src")
	require.NoError(t, err)
	inPython := func(team string) string {
		return fmt.Sprintf("%sPYTHONPATH=%s %s -Bc '%s'", ana, source, python, fmt.Sprintf(script, team))
	}
	assert.Equal(t, "was here\n", o.on(adminHost, inPython("vision")))
	refused(inPython("speech"), "permission denied")

	o.follow("Letting a team run jobs")
	o.on(adminHost, "muster node list --json | grep gpu1 # until it has registered")
	const job = "command: cat job.yml; env\ncode: .\ndistribution: {type: pytorch}\nqueue_settings: {team: %s}\n"
	for _, team := range []string{"vision", "speech"} {
		require.NoError(t, os.Mkdir(filepath.Join(o.workDir(), team), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(o.workDir(), team, "job.yml"), fmt.Appendf(nil, job, team), 0o600))
	}
	jobLog := o.on(adminHost, ana+"muster job submit --follow vision/job.yml")
	assert.Contains(t, jobLog, "team: vision")
	assert.NotRegexp(t, "MUSTER_(USER|PASSWORD|TOKEN|KEY)", jobLog)
	refused(ana+"muster job submit speech/job.yml", `needs the permission "jobs"`)

	o.on(adminHost, "cp ana.password old.password; TOKEN=$("+ana+"muster auth token)")
	o.stop("a", "b", "c")
	o.restart("a", "b", "c")
	o.on(adminHost, "MUSTER_TOKEN=$TOKEN muster get vision/greeting --timeout 0")
	o.follow("Changing a password")
	refused("MUSTER_TOKEN=$TOKEN muster get vision/greeting", "the token is not valid")
	refused("muster get vision/greeting --user ana --password-file old.password", "password is wrong")
	for secret := range strings.FieldsSeq(o.on(adminHost, "cat *.password; echo $TOKEN")) {
		for _, member := range o.members {
			assert.NotContains(t, member.Stderr(), secret)
		}
	}
}
