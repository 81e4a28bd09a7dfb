package clustertest

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/codepack"
	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

// jobFolder writes a job file beside a folder src, and returns both paths.
func jobFolder(t *testing.T, text string) (file, src string) {
	dir := t.TempDir()
	file, src = filepath.Join(dir, "job.yml"), filepath.Join(dir, "src")
	require.NoError(t, errors.Join(os.Mkdir(src, 0o700), os.WriteFile(file, []byte("code: src\n"+text), 0o600)))
	return file, src
}

func TestTheLargestCodeGoesThereAndBackInLittleMemory(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	f := startFleet(t)
	file, src := jobFolder(t, "name: big\ncommand: mv weights $MUSTER_MODELS_DIR && echo moved\n")
	weights, err := os.Create(filepath.Join(src, "weights"))
	require.NoError(t, err)
	sent := sha256.New()
	_, err = io.CopyN(io.MultiWriter(weights, sent), rand.NewChaCha8([32]byte{}), codepack.MaxBytes)
	require.NoError(t, errors.Join(err, weights.Close()))

	extra := filepath.Join(src, "zero")
	require.NoError(t, os.WriteFile(extra, []byte{0}, 0o600))
	refused := run(t, f.muster("job", "submit", file))
	assert.Equal(t, 2, refused.status)
	assert.Contains(t, refused.stderr, `"zero" (1 B) takes the code past its limit of 256 MiB`)
	require.NoError(t, os.Remove(extra))

	assert.Equal(t, "big\nmoved\n", start(t, f.muster("job", "submit", file, "--follow")).succeed())
	out := t.TempDir()
	start(t, f.muster("job", "download", "big", "models", "--output", out)).succeed()
	weights, err = os.Open(filepath.Join(out, "rank-0", "models", "weights"))
	require.NoError(t, err)
	received := sha256.New()
	_, err = io.Copy(received, weights)
	require.NoError(t, errors.Join(err, weights.Close()))
	assert.Equal(t, sent.Sum(nil), received.Sum(nil))

	if runtime.GOOS != "linux" {
		return
	}
	for _, member := range f.Members {
		process, err := procfs.NewProc(member.Process().PID())
		require.NoError(t, err)
		status, err := process.NewStatus()
		require.NoError(t, err)
		t.Logf("%s has used at most %d MiB", member, status.VmHWM>>20)
		assert.Less(t, status.VmHWM, uint64(codepack.MaxBytes), "the memory of %s", member)
	}
}

func TestLogsAreFollowedThroughDeathsOfMembersAndOfAnAgent(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	f := startFleet(t)
	file, src := jobFolder(t, fmt.Sprintf("name: talk\ncommand: sh talk.sh %s ${{outputs.said}}\noutputs: {said: "+
		"}\nresources: {instance_count: 2}\n", f.dir))
	require.NoError(t, os.WriteFile(filepath.Join(src, "talk.sh"), []byte(`for step in 0 1 2 3; do
		until [ -e "$1/$step" ]; do sleep 0.05; done
		echo "attempt $MUSTER_ATTEMPT step $step"
		# A restart would wait for what a lost node had written there.
		[ "$MUSTER_ATTEMPT" = 1 ] || echo "attempt $MUSTER_ATTEMPT step $step" >"$2/last"
	done`), 0o600))
	job := f.awaitRunning(f.submitFile(file), 1)
	assert.Contains(t, run(t, f.muster("job", "submit", file)).stderr, "talk", "a second job of that name")
	follower := start(t, f.muster("job", "logs", "talk", "--follow"))
	step := func(n int) {
		f.open(strconv.Itoa(n))
		eventually(t, "both ranks' lines are printed", func() bool {
			return strings.Count(follower.Stdout(), fmt.Sprintf("attempt 1 step %d\n", n)) == 2
		})
	}
	// Whichever members the follower and the agents are using, one of these is theirs.
	for n, member := range f.Members {
		member.Kill()
		step(n)
		f.restart()
	}
	f.agentOf(job, 1).Kill()
	f.awaitRunning("talk", 2)
	f.open("3")
	printed := follower.succeed()
	f.awaitEnd("talk", pb.JobState_JOB_STATE_SUCCEEDED)
	for rank := range 2 {
		assert.Equal(t, []string{"1 step 0", "1 step 1", "1 step 2", "2 step 0", "2 step 1", "2 step 2", "2 step 3"},
			allMatches(fmt.Sprintf(`\[rank%d\]: attempt (.*)`, rank), printed))
	}

	out := t.TempDir()
	start(t, f.muster("job", "download", "talk", "--rank", "1", "--output", out)).succeed()
	last, err := os.ReadFile(filepath.Join(out, "rank-1", "outputs", "said", "last"))
	require.NoError(t, err)
	assert.Equal(t, "attempt 2 step 3\n", string(last))
	assert.NoDirExists(t, filepath.Join(out, "rank-0"))
}
