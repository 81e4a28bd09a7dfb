package agent

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestALogThatLosesOutputSaysSo(t *testing.T) {
	needs.Integration(t)
	needs.Root(t)
	needs.Program(t, "mpirun")
	const printed = 11 << 20
	for _, kind := range []pb.Distribution_Type{pb.Distribution_TYPE_NONE, pb.Distribution_TYPE_MPI} {
		t.Run(kind.String(), func(t *testing.T) {
			disk := t.TempDir()
			require.NoError(t, syscall.Mount("small", disk, "tmpfs", 0, "size=8m")) // room for the agent's probe
			t.Cleanup(func() { assert.NoError(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
			l := startLab(t, 0)
			cfg := l.config("n0")
			cfg.WorkDir = disk
			l.startAgent(cfg)

			spec := script("loud", 1, 0, `head -c 11M /dev/zero`)
			spec.Distribution = &pb.Distribution{Type: kind}
			job := l.wait(l.start(spec), pb.JobState_JOB_STATE_SUCCEEDED)
			assert.Regexp(t, `the logs have lost [3-7]\.\d MiB of output: no space left`,
				job.GetTasks()[0].GetStatus().GetStorageNote())
			log, err := os.ReadFile(l.workspace(job, 0).Log(0))
			require.NoError(t, err)
			accounted := strings.Count(string(log), "\x00")
			for _, gap := range regexp.MustCompile(`muster: (\d+) bytes of output were lost here: no space left`).FindAllSubmatch(log, -1) {
				lost, _ := strconv.Atoi(string(gap[1]))
				accounted += lost
			}
			assert.Equal(t, printed, accounted)
		})
	}
}
