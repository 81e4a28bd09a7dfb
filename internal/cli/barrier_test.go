package cli

import (
	"testing"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestBarrierCommand(t *testing.T) {
	muster := commandsFor(t, membertest.Start(t, 1).Endpoints())
	t.Setenv("RANK", "")
	t.Setenv("MUSTER_FENCE", "")
	t.Setenv("WORLD_SIZE", "6")

	early := []string{
		"barrier", "sync", "--rank=0", "--rank=2", "--value=a,b", "--value=two\nlines", "--node-name=gpu1",
	}
	timedOut := muster(append(early, "--timeout=300ms", "--json")...)
	timedOut.fails(t, clikit.ExitNo,
		`barrier "sync" timed out with 2 of 6 ranks present: ranks 1 and 3-5 have not arrived`)
	timedOut.stdout.await(t, `{"absent":[{"first":1,"last":1},{"first":3,"last":5}]}`+"\n")
	muster("barrier", "sync", "--rank=1", "--size=7", "--node-name=gpu2").
		fails(t, clikit.ExitBadInput, `rank 1 on gpu2 gives barrier "sync" size 7, but rank 0 on gpu1 gave it size 6`)

	again := muster(early...)
	muster("barrier", "sync", "--rank=1,3,4,5").prints(t, "")
	again.prints(t, "a,b\n\n\"two\\nlines\"\n\n\n\n")

	muster("barrier", "sync", "--delete").prints(t, "")
	muster("barrier", "sync", "--rank=0", "--size=1", "--value=\xff", "--json").prints(t,
		`{"absent":[],"values":[{"value_base64":"/w=="}]}`+"\n")

	muster("barrier", "other").fails(t, clikit.ExitBadInput, "give --rank, or set RANK")
	muster("barrier", "other", "--rank=6").fails(t, clikit.ExitBadInput, "has no rank 6: its ranks are from 0 to 5")
	muster("barrier", "other", "--rank=0", "--value=a", "--value=b").fails(t, clikit.ExitBadInput,
		"2 values for 1 ranks")
	t.Setenv("WORLD_SIZE", "many")
	muster("barrier", "other", "--rank=0").fails(t, clikit.ExitBadInput, `WORLD_SIZE is "many"`)
	t.Setenv("MUSTER_FENCE", "1-ffff")
	muster("barrier", "other", "--rank=0", "--size=1").fails(t, clikit.ExitNo, "round has ended")
	muster("barrier", "other", "--rank=0", "--size=1", "--global").prints(t, "")
}
