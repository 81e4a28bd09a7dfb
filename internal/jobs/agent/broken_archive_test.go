package agent

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestAJobThatIsStoppedBetweenDeletingAndSavingGetsItsCheckpointBack(t *testing.T) {
	needLinux(t)
	for _, from := range []string{"its workspace", "storage"} {
		t.Run(from, func(t *testing.T) {
			t.Parallel()
			l := startLab(t, 1)
			job := l.start(stored(script("gap", 1, 2, `cd $MUSTER_MODELS_DIR
				if [ $MUSTER_ATTEMPT = 2 ]; then echo found $(cat *) >../logs/found-2; sleep 600; fi
				echo step 100 >last.pt; until [ -e ../next ]; do sleep 0.02; done
				rm last.pt; echo >../deleted; sleep 600`), t.TempDir()))
			awaitListed := func(entry string) {
				require.Eventually(t, func() bool {
					manifest, _ := os.ReadFile(filepath.Join(l.storedCheckpoint(job), "../../../..", outputs.ManifestName))
					held, _ := (&workDir{}).record(l.workspace(job, 0))
					return held.Written && strings.Contains(string(manifest), entry)
				}, testTimeout, 5*time.Millisecond)
			}
			awaitListed(`last.pt":{"size":9,`)
			require.NoError(t, os.WriteFile(l.workspace(job, 0).Folder(0, "next"), nil, 0o600))
			awaitListed(`deleted":`)
			l.evict("n0")
			l.awaitNote(job, pb.StorageSaved)
			if from == "its workspace" {
				require.NoError(t, l.store.ResumeNode(l.ctx, "n0"))
			} else {
				l.startAgent(l.config("n1"))
			}
			assert.Equal(t, "found step 100", l.found("gap", 2, 0))
		})
	}
}

func TestTheLastFilesOfAnMPIJobThatSucceededAreNotDoubted(t *testing.T) {
	end := ending{at: time.Now(), stopped: true, status: &pb.TaskStatus{Processes: []*pb.TaskProcess{{Rank: 0}}}}
	file := outputs.Change{Modified: end.at}
	assert.Equal(t, outputs.StrongDoubt, end.doubt(file))
	end.succeeded = true
	assert.Equal(t, outputs.NoDoubt, end.doubt(file))
}

func TestARestartGetsTheCheckpointBeforeABrokenNewOne(t *testing.T) {
	needLinux(t)
	for _, from := range []string{"its workspace", "storage", "the node"} {
		t.Run(from, func(t *testing.T) {
			t.Parallel()
			l := startLab(t, 1)
			job := l.start(stored(script("torn", 1, 2, `cd $MUSTER_MODELS_DIR
				if [ $MUSTER_ATTEMPT = 2 ]; then echo $(ls) $(cat *) >../logs/found-2; sleep 600; fi
				echo step 100 >last.pt; until [ -e ../next ]; do sleep 0.02; done
				exec 3>new.pt; printf 'PK\003\004half' >&3; rm last.pt; echo >../cut; sleep 600`), t.TempDir()))
			rank := filepath.Dir(l.workspace(job, 0).Folder(0, workspace.Models))
			require.Eventually(t, func() bool {
				manifest, _ := os.ReadFile(filepath.Join(l.storedCheckpoint(job), "../../../..", outputs.ManifestName))
				return strings.Contains(string(manifest), `last.pt":{"size":9,`)
			}, testTimeout, 5*time.Millisecond)
			aside := filepath.Join(filepath.Dir(l.storedCheckpoint(job)), "new.pt"+outputs.CutOffSuffix)
			if from == "the node" { // a folder in the way makes the last copy fail
				require.NoError(t, os.MkdirAll(filepath.Join(aside, "in the way"), 0o700))
			}
			require.NoError(t, os.WriteFile(filepath.Join(rank, "next"), nil, 0o600))
			l.line(filepath.Join(rank, "cut"))
			l.evict("n0")
			if from == "the node" {
				l.awaitNote(job, "storage is failing")
			} else {
				assert.Contains(t, l.awaitNote(job, pb.StorageSaved),
					`1 may have been cut off, such as "ranks/0/models/new.pt"`)
				l.awaitContent(aside, "PK\x03\x04half")
			}

			if from == "its workspace" {
				require.NoError(t, l.store.ResumeNode(l.ctx, "n0"))
			} else {
				l.startAgent(l.config("n1"))
			}
			assert.Equal(t, "last.pt step 100", l.found("torn", 2, 0))
			if from == "the node" {
				require.NoError(t, os.RemoveAll(aside))
			}
		})
	}
}
