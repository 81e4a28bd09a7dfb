package clustertest

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

// fill writes keys of several kinds, and returns a listing of them.
func (o *operator) fill() string {
	o.on(adminHost, `for i in 1 2 3 4 5; do muster set "job/$i" "value $i"; muster add counter "$i"; done
muster set --ttl 1h leased yes
muster del job/3
head -c 1500000 /dev/urandom | base64 -w0 | muster set large --file -`)
	return o.contents()
}

func (o *operator) contents() string { return o.on(adminHost, "muster ls --values --json --timeout 0") }

func TestManualBacksUpAndRestores(t *testing.T) {
	t.Parallel()
	o := newOperator(t)
	o.follow("Running a cluster")
	saved := o.fill()
	require.Contains(t, o.follow("Backing up"), "SHA-256:")
	o.on(adminHost, "muster set later 'is lost'")

	o.destroy("a", "b", "c")
	require.Contains(t, o.follow("Restoring a backup"), "(7 keys)")
	require.Equal(t, saved, o.contents())
	o.on(adminHost, "muster set after yes")
	o.stop("a", "b", "c")
	o.restart("a", "b", "c")
	require.Equal(t, "yes\n", o.on(adminHost, "muster get after --timeout 0"))
}

func TestManualRecoversFromOneSurvivor(t *testing.T) {
	t.Parallel()
	o := newOperator(t)
	o.follow("Running a cluster")
	held := o.fill()
	o.on("a", "muster count --endpoints $IP:2379 --timeout 0") // it has caught up
	o.destroy("b", "c")
	o.members["a"].Kill()

	printed := o.follow("Recovering from the loss of a majority")
	require.Contains(t, printed, "Any later write is lost")
	require.Contains(t, printed, "leaves out b, c")
	require.Equal(t, held, o.contents())
	o.on(adminHost, "muster set after yes")
	o.destroy("a")
	require.Equal(t, "yes\n", o.on(adminHost, "muster get after --timeout 0"))
}

func TestManualClearsAnAlarm(t *testing.T) {
	t.Parallel()
	needs.Program(t, "curl")
	o := newOperator(t)
	o.follow("Running a cluster")
	held := o.fill()
	var id uint64
	_, err := fmt.Sscanf(allMatches(`(?m)^c +(\w+)`, o.on(adminHost, "muster status"))[0], "%x", &id)
	require.NoError(t, err)
	// The server's own tests make a member's state differ.
	const raise = `curl -sf 10.0.0.1:2379/v3/maintenance/alarm -d '{"action":"ACTIVATE","alarm":"CORRUPT","memberID":"%d"}'`
	o.on(adminHost, fmt.Sprintf(raise, id))
	o.members["c"].waitLine("alarm raised.*CORRUPT")
	seen := o.on(adminHost, `muster status --endpoints 10.0.0.1:2379
curl -s 10.0.0.1:2379/health 10.0.0.1:2379/metrics 10.0.0.3:2379/readyz
curl -sf '10.0.0.1:2379/health?exclude=CORRUPT' 10.0.0.1:2379/readyz
curl -s 10.0.0.3:2379/v3/maintenance/alarm -d '{}'
curl -s 10.0.0.3:2379/v3/kv/range -d '{"key":"YQ=="}'`)
	for _, sign := range []string{
		"alarmed;", "CORRUPT: raised", `"reason":"ALARM CORRUPT"`, `muster_alarm{kind="corrupt"} 1`,
		"member c serves no clients", `"alarm":"CORRUPT"`, "etcdserver: corrupt cluster",
	} {
		require.Contains(t, seen, sign)
	}
	require.Equal(t, held, o.contents(), "the others serve")

	require.Contains(t, o.step("Alarms"), fmt.Sprintf("CORRUPT  %016x", id))
	o.destroy("c")
	o.step("Alarms")
	healthy := "curl -sf --fail-early 10.0.0.{1,2,3}:2379/health # until all have heard"
	o.on(adminHost, healthy)

	o.on(adminHost, fmt.Sprintf(raise, 0))
	require.Contains(t, o.follow("Alarms"), "CORRUPT  0000000000000000")
	o.on(adminHost, healthy)
}

func TestManualSavesWithEtcdctl(t *testing.T) {
	t.Parallel()
	needs.Program(t, "etcdctl")
	o := newOperator(t)
	o.follow("Running a cluster")
	saved := o.fill()
	o.follow("With etcdctl")
	require.NoError(t, os.Rename(filepath.Join(o.workDir(), "backup.db"), filepath.Join(o.workDir(), "backup.snap")))
	o.destroy("a", "b", "c")
	o.follow("Restoring a backup")
	require.Equal(t, saved, o.contents())
}
