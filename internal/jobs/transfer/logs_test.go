package transfer_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/transfer"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// transcript is what has been read of each rank's log.
type transcript struct {
	mu    sync.Mutex
	ranks map[int]string
}

func (s *transcript) add(piece client.LogPiece) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ranks[piece.Rank] += string(piece.Data)
	return nil
}

func (s *transcript) of(rank int) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ranks[rank]
}

func (l *lab) logs(from backend.Files, id string, opts client.LogOptions) (map[int]string, error) {
	read := transcript{ranks: map[int]string{}}
	err := transfer.Logs(l.ctx, from, id, transfer.LogOptions(opts), func(piece transfer.LogPiece) error {
		return read.add(client.LogPiece(piece))
	})
	return read.ranks, err
}

func TestLogs(t *testing.T) {
	t.Parallel()
	l := newLab(t)
	a, b := l.run(specOf("job"))
	long := strings.Repeat("x", backend.ChunkBytes+5) + "\n"
	l.append(a.NodeLog(), "launcher\n")
	l.append(a.ServiceLog("board"), "serving\n")
	l.append(a.Log(0), "one\ntwo\nunfinished")
	l.append(b.Log(3), "first\n"+long+"last\n")

	all := map[int]string{-1: "launcher\n", 0: "one\ntwo\nunfinished", 3: "first\n" + long + "last\n"}
	for _, from := range []backend.Files{l.user, l.Server(0), l.Server(1), l.Server(2)} {
		got, err := l.logs(from, "job", client.LogOptions{})
		require.NoError(t, err)
		assert.Equal(t, all, got)
	}
	for _, c := range []struct {
		opts client.LogOptions
		want map[int]string
	}{
		{client.LogOptions{Ranks: []int{0}}, map[int]string{0: all[0]}},
		{client.LogOptions{Node: "b"}, map[int]string{3: all[3]}},
		{client.LogOptions{Tail: new(2)}, map[int]string{-1: all[-1], 0: "two\nunfinished", 3: long + "last\n"}},
		{client.LogOptions{Tail: new(0)}, map[int]string{}},
		{client.LogOptions{Path: workspace.Dir("").ServiceLog("board")}, map[int]string{-1: "serving\n"}},
	} {
		got, err := l.logs(l.user, "job", c.opts)
		require.NoError(t, err)
		assert.Equal(t, c.want, got)
	}
	for want, opts := range map[string]client.LogOptions{
		"no files of a rank 9": {Ranks: []int{9}}, `has not run on a node "c"`: {Node: "c"},
		`has no file "nothing"`: {Path: "nothing"}, "leaves the job's workspace": {Path: "../other.2"},
	} {
		_, err := l.logs(l.user, "job", opts)
		assert.ErrorContains(t, err, want)
	}

	l.lose("b")
	got, err := l.logs(l.user, "job", client.LogOptions{})
	assert.ErrorIs(t, err, client.ErrNodeAway)
	assert.Equal(t, all[0], got[0], "the other node's logs come first")
	_, err = l.logs(l.user, "job", client.LogOptions{Ranks: []int{0}})
	assert.NoError(t, err)
}

func TestFollowingLosesNothingAsEachMemberStops(t *testing.T) {
	t.Parallel()
	l := newLab(t)
	a, b := l.run(specOf("job"))
	read, ended := transcript{ranks: map[int]string{}}, make(chan error, 1)
	follower := l.Client()
	go func() { ended <- follower.JobLogs(l.ctx, "job", client.LogOptions{Follow: true}, read.add) }()

	var want string
	write := func(text string) {
		want += text
		l.append(a.Log(1), text)
		l.append(b.Log(2), text)
	}
	for member := range 3 {
		write(fmt.Sprintln("before", member))
		l.Stop(member)
		write("no end of line, ")
		require.Eventually(t, func() bool {
			return read.of(1) == want && read.of(2) == want
		}, membertest.Timeout, membertest.Poll)
		l.Restart(member)
		l.WaitHealthy()
	}
	write("the end")
	l.report("job", pb.TaskState_TASK_STATE_EXITED)
	require.NoError(t, <-ended)
	assert.Equal(t, map[int]string{1: want, 2: want}, read.ranks)
}
