package server

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/jobs/codepack"
	pb "github.com/muster/muster/proto/muster/v1"
)

// queueCode submits a job with code, and returns the code's path in a data directory.
func (c *testCluster) queueCode(via int) string {
	var archive bytes.Buffer
	w := codepack.NewWriter(&archive)
	require.NoError(c.t, w.File("train.py", 0, 4, strings.NewReader("pass")))
	require.NoError(c.t, w.Close())
	lease := c.persist(via, ops.Grant(&pb.LeaseGrant{TtlMs: 10 * testTimeout.Milliseconds()})).GetLease().GetId()
	c.persist(via, ops.RegisterNode(&pb.NodeSpec{Name: "node", Address: "127.0.0.1"}, lease))
	code, err := c.members[via].PutCode(c.ctx, bytes.NewReader(archive.Bytes()), int64(archive.Len()))
	require.NoError(c.t, err)
	c.persist(via, ops.SubmitJob(&pb.JobSpec{Command: "true", Code: code,
		Resources: &pb.JobResources{InstanceCount: 1}}))
	return filepath.Join(codeDir, code.GetSha256())
}

func TestNoChangeOfMembersLeavesJobsCodeBehind(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 1)
		code := c.queueCode(0)
		fresh, id := c.addMember(0, addLearner)
		c.start(fresh)
		folder := filepath.Join(c.configs[fresh].DataDir, codeDir)
		copied := filepath.Join(c.configs[fresh].DataDir, code)
		// While a file stands in the folder's place, the member can store nothing.
		block := func() {
			require.Eventually(t, func() bool {
				return os.RemoveAll(folder) == nil &&
					os.WriteFile(folder, nil, 0o600) == nil
			}, testTimeout, testPoll)
		}
		answer := func(req *pb.Request, words string) {
			t.Helper()
			require.Eventually(t, func() bool {
				_, err := c.members[0].Do(c.ctx, req)
				return err == nil && words == "" || err != nil && words != "" && strings.Contains(err.Error(), words)
			}, testTimeout, testPoll)
		}

		block()
		answer(changeOf(promote, id), "has not caught up with the jobs' code")
		require.NoError(t, os.Remove(folder))
		answer(changeOf(promote, id), "")
		require.FileExists(t, copied)

		block()
		answer(changeOf(remove, c.id(0)), "could lose jobs' code")
		require.NoError(t, os.Remove(folder))
		c.persist(fresh, changeOf(remove, c.id(0)))
		require.FileExists(t, copied)
	})
}

func TestAMemberThatIsDownIsNotRemovedWithTheLastCopyOfCode(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3)
		code, holder := c.queueCode(0), c.id(2)
		c.awaitCode(code)
		for i := range 3 {
			c.stop(i)
		}
		for i := range 2 {
			require.NoError(t, os.Remove(filepath.Join(c.configs[i].DataDir, code)))
			c.start(i)
		}
		c.persist(0, put("k", nil))
		require.Eventually(t, func() bool {
			_, err := c.members[0].Do(c.ctx, changeOf(remove, holder))
			return err != nil && strings.Contains(err.Error(), "could lose jobs' code")
		}, testTimeout, testPoll)

		c.start(2)
		c.awaitCode(code)
		c.stop(2)
		c.persist(0, changeOf(remove, holder))
	})
}
