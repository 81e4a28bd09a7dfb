package eggroll_test

import (
	"archive/zip"
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/frontend/eggroll"
	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/jobs/agent"
	"github.com/muster/muster/internal/jobs/agent/task"
	"github.com/muster/muster/internal/jobs/codepack"
	"github.com/muster/muster/internal/testkit/eggrollclient"
	"github.com/muster/muster/internal/testkit/membertest"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

const timeout = 2 * time.Minute

// lab is a member and two agents with two GPUs each. Its jobs are shell scripts.
type lab struct {
	t      *testing.T
	ctx    context.Context
	conn   *grpc.ClientConn
	store  *client.Client
	python string
}

func startLab(t *testing.T) *lab {
	cluster, conn := start(t)
	ctx := membertest.Context(t)
	l := &lab{t, ctx, conn, cluster.Client(), filepath.Join(t.TempDir(), "python")}
	require.NoError(t, os.WriteFile(l.python, []byte("#!/bin/sh\nshift 2\nexec sh \"$@\"\n"), 0o700))
	for _, name := range []string{"n0", "n1"} {
		registered, ended := make(chan struct{}, 1), make(chan error, 1)
		cfg := agent.Config{
			Client: l.store, Name: name, GPUs: []string{"0", "1"}, AllowSharing: true, TTL: timeout, WorkDir: t.TempDir(),
			KeepFor: agent.DefaultKeepFor, KeepBytes: agent.DefaultKeepBytes, Env: agent.Inheritable(os.Environ(), []string{"GORACE"}),
			Logger: hclog.NewNullLogger(), Registered: func() { registered <- struct{}{} },
		}
		cfg.Frontends = task.Frontends{Proxy: tcpstore.RoundProxy{}, RegisterEggrollStore: eggroll.RegisterStore}
		go func() { ended <- agent.Run(ctx, cfg) }()
		select {
		case <-registered:
		case err := <-ended:
			require.FailNow(t, "the agent did not register", "%v", err)
		}
		t.Cleanup(func() { assert.NoError(t, <-ended) })
	}
	return l
}

func (l *lab) job(id string) eggrollclient.Job { return eggrollclient.Job{Conn: l.conn, ID: id} }

func (l *lab) request(ranks uint32, script string) *eggrollpb.SubmitJobRequest {
	return &eggrollpb.SubmitJobRequest{
		JobType: "deepspeed", WorldSize: ranks, Files: map[string][]byte{"main.sh": []byte(script)},
		Options: map[string]string{eggroll.ScriptOption: "main.sh", eggroll.PythonOption: l.python},
	}
}

func (l *lab) submit(id string, req *eggrollpb.SubmitJobRequest) eggrollclient.Job {
	l.t.Helper()
	ranks, err := l.job(id).Submit(l.ctx, req)
	require.NoError(l.t, err)
	require.Len(l.t, ranks, int(req.GetWorldSize()))
	return l.job(id)
}

// statuses returns the job's status and then its ranks'.
func (l *lab) statuses(job eggrollclient.Job) string {
	l.t.Helper()
	resp, err := job.Query(l.ctx)
	require.NoError(l.t, err)
	all := resp.GetStatus()
	for _, rank := range resp.GetProcessors() {
		all += " " + rank.GetStatus()
	}
	return all
}

func (l *lab) await(job eggrollclient.Job) string {
	l.t.Helper()
	_, err := l.store.WaitJob(l.ctx, job.ID)
	require.NoError(l.t, err)
	return l.statuses(job)
}

func (l *lab) log(job eggrollclient.Job, req *eggrollpb.GetLogRequest) (lines []string, err error) {
	err = job.Log(l.ctx, req, func(line string) { lines = append(lines, line) })
	return lines, err
}

// zipOf makes an archive of one entry.
func zipOf(t *testing.T, name string, mode fs.FileMode, content string) []byte {
	var buffer bytes.Buffer
	archive, header := zip.NewWriter(&buffer), &zip.FileHeader{Name: name}
	header.SetMode(mode)
	entry, err := archive.CreateHeader(header)
	require.NoError(t, err)
	_, err = io.WriteString(entry, content)
	require.NoError(t, err)
	require.NoError(t, archive.Close())
	return buffer.Bytes()
}

// zipDeclaring makes an archive whose entry has ten bytes, whatever it declares.
func zipDeclaring(t *testing.T, size uint64) []byte {
	var buffer bytes.Buffer
	archive := zip.NewWriter(&buffer)
	entry, err := archive.CreateRaw(&zip.FileHeader{Name: "big", UncompressedSize64: size, CompressedSize64: 10})
	require.NoError(t, err)
	_, err = entry.Write(make([]byte, 10))
	require.NoError(t, err)
	require.NoError(t, archive.Close())
	return buffer.Bytes()
}

func unzip(t *testing.T, zipped []byte) map[string]string {
	archive, err := zip.NewReader(bytes.NewReader(zipped), int64(len(zipped)))
	require.NoError(t, err)
	files := map[string]string{}
	for _, file := range archive.File {
		content, err := fs.ReadFile(archive, file.Name)
		require.NoError(t, err)
		files[file.Name] = string(content)
	}
	return files
}

func TestRanksGetTheirEnvironmentAndTheirFilesComeBack(t *testing.T) {
	l := startLab(t)
	req := l.request(3, `set -e
		echo "$RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_SIZE $CROSS_RANK/$CROSS_SIZE $CUDA_VISIBLE_DEVICES $EGGROLL_DEEPSPEED_STORE_PREFIX" > models/place
		echo "$1|$2|$COLOUR|$(cat lib/deep/data)" > "$EGGROLL_DEEPSPEED_CONTAINER_RESULT_DIR/given"
		[ "$EGGROLL_CONTAINER_DIR" -ef . ]
		[ "$RANK" != 1 ] || { mkdir models/sub; head -c 5000000 /dev/urandom > models/sub/big; }
		seq 300 > "$EGGROLL_CONTAINER_LOGS_DIR/INFO.log"
		printf 'out %s \377\r\n' "$RANK"; echo err >&2`)
	req.CommandArguments, req.EnvironmentVariables = []string{"a 'b' $c", ""}, map[string]string{"COLOUR": "red", "RANK": "7"}
	req.ZippedFiles = map[string][]byte{"lib": zipOf(t, `deep\data`, 0o644, "zipped")}
	job := l.submit("first", req)

	lines, err := l.log(job, &eggrollpb.GetLogRequest{Rank: "2", LogType: "stdout"})
	require.NoError(t, err)
	assert.Equal(t, []string{"out 2 \uFFFD"}, lines)
	require.Equal(t, "FINISHED FINISHED FINISHED FINISHED", l.await(job))
	for start, want := range map[int32]int{0: 200, 2: 2, 1000: 300} {
		lines, err = l.log(job, &eggrollpb.GetLogRequest{StartLine: start})
		require.NoError(t, err)
		require.Len(t, lines, want)
		assert.Equal(t, "300", lines[want-1])
	}
	for want, req := range map[string]*eggrollpb.GetLogRequest{
		"110: job first has no file": {LogType: "DEBUG"}, "110: logType": {LogType: "../../0/logs/INFO"},
		"111: job first has no rank 3": {Rank: "3"}, "111: the rank": {Rank: "x"},
	} {
		_, err = l.log(job, req)
		require.ErrorContains(t, err, want)
	}

	inline, err := job.Download(l.ctx, eggrollpb.ContentType_MODELS, 2, 1, 0)
	require.NoError(t, err)
	split, err := job.DownloadBySplit(l.ctx, eggrollpb.ContentType_MODELS)
	require.NoError(t, err)
	for rank, want := range []string{"0/3 0/2 0/2 0,1 first\n", "1/3 1/2 0/2 0,1 first\n", "2/3 0/1 1/2 0 first\n"} {
		assert.Equal(t, want, unzip(t, inline[2-rank])["place"])
		assert.True(t, bytes.Equal(inline[2-rank], split[int32(rank)]), "the two paths differ for rank %d", rank)
	}
	assert.Len(t, unzip(t, split[1])["sub/big"], 5_000_000)
	contents := func(content eggrollpb.ContentType) map[string]string {
		zips, err := job.DownloadBySplit(l.ctx, content, 2)
		require.NoError(t, err)
		require.Len(t, zips, 1)
		return unzip(t, zips[2])
	}
	assert.Equal(t, map[string]string{"given": "a 'b' $c||red|zipped\n"}, contents(eggrollpb.ContentType_RESULT))
	assert.Equal(t, "err\n", contents(eggrollpb.ContentType_LOGS)["stderr.log"])
	for _, name := range []string{"main.sh", "lib/deep/data", "models/place", "logs/stdout.log", "result/given"} {
		assert.Contains(t, contents(eggrollpb.ContentType_ALL), name)
	}
	_, err = job.Download(l.ctx, eggrollpb.ContentType_ALL, 3)
	require.ErrorContains(t, err, "job first has no rank 3")
	_, err = job.DownloadBySplit(l.ctx, eggrollpb.ContentType_ALL, 0, 0)
	require.ErrorContains(t, err, "rank 0 is asked for twice")
	_, err = job.Submit(l.ctx, req)
	require.ErrorContains(t, err, "job first already exists")
}

func TestOneRanksFailureKillsTheOthers(t *testing.T) {
	l := startLab(t)
	job := l.submit("failing", l.request(2, `[ "$RANK" = 1 ] && exit 3; exec sleep 600`))
	assert.Equal(t, "ERROR KILLED ERROR", l.await(job))
}

func TestARestartKeepsTheRanksFolder(t *testing.T) {
	l := startLab(t)
	job := l.submit("again", l.request(4, `echo "$MUSTER_ATTEMPT" >> logs/INFO.log; [ "$MUSTER_ATTEMPT" = 2 ] || exec sleep 600`))
	require.Eventually(t, func() bool {
		zips, err := job.Download(l.ctx, eggrollpb.ContentType_LOGS, 0)
		return err == nil && unzip(t, zips[0])["INFO.log"] != ""
	}, timeout, 5*time.Millisecond)
	for _, req := range []*pb.Request{ops.DrainNode(&pb.DrainNode{Name: "n1", Evict: true}), ops.ResumeNode("n1")} {
		_, err := l.store.Do(l.ctx, req)
		require.NoError(t, err)
	}
	assert.Equal(t, "FINISHED FINISHED FINISHED FINISHED FINISHED", l.await(job))
	lines, err := l.log(job, &eggrollpb.GetLogRequest{})
	require.NoError(t, err)
	assert.Equal(t, []string{"1", "2"}, lines)
}

func TestOneAnswerHasALimit(t *testing.T) {
	l := startLab(t)
	job := l.submit("large", l.request(1, `dd of=models/holes bs=1048576 seek=129 count=0 < /dev/null`))
	require.Equal(t, "FINISHED FINISHED", l.await(job))
	uncompressed := &eggrollpb.DsDownloadRequest{SessionId: job.ID}
	err := eggrollclient.Call(l.ctx, l.conn, "job/downloadJob", uncompressed, &eggrollpb.DownloadJobResponse{})
	require.ErrorContains(t, err, "the zips exceed the limit of 128 MiB")
}

func TestShortageStopAndKill(t *testing.T) {
	l := startLab(t)
	enough := func(check string, gpus int64) bool {
		req := &eggrollpb.CheckResourceEnoughRequest{ResourceType: "VGPU_CORE", CheckType: check, RequiredResourceCount: gpus}
		resp := &eggrollpb.CheckResourceEnoughResponse{}
		require.NoError(t, eggrollclient.Call(l.ctx, l.conn, "resource/queryClusterResourceInfo", req, resp))
		require.Len(t, resp.GetClusterInfo().GetServerNodes(), 2)
		return resp.GetIsEnough()
	}
	assert.Equal(t, []bool{true, false, true, false},
		[]bool{enough("nodeCheck", 2), enough("nodeCheck", 3), enough("clusterCheck", 4), enough("clusterCheck", 5)})

	const stubborn = `trap '' TERM; sleep 600`
	hog := l.submit("hog", l.request(3, stubborn))
	assert.Equal(t, []bool{true, false}, []bool{enough("clusterCheck", 1), enough("clusterCheck", 2)})
	_, err := hog.DownloadBySplit(l.ctx, eggrollpb.ContentType_MODELS)
	require.NoError(t, err)
	assert.Equal(t, "ACTIVE RUNNING RUNNING RUNNING", l.statuses(hog), "the end of a download stops nothing")

	for i, options := range []*eggrollpb.ResourceOptions{{ResourceExhaustedStrategy: "throw_error"}, {TimeoutSeconds: 1}} {
		req, job := l.request(2, stubborn), l.job(fmt.Sprint("not-started", i))
		req.ResourceOptions = options
		_, err := job.Submit(l.ctx, req)
		require.ErrorContains(t, err, "was not started: ")
		assert.Equal(t, "ERROR", l.statuses(job))
	}

	sharing := l.request(3, `[ "$WORLD_SIZE" = 3 ]`)
	sharing.ResourceOptions = &eggrollpb.ResourceOptions{ResourceExhaustedStrategy: "ignore"}
	assert.Equal(t, "FINISHED FINISHED FINISHED FINISHED", l.await(l.submit("sharing", sharing)))

	queue := func(id string) <-chan error {
		returned := make(chan error, 1)
		go func() {
			_, err := l.job(id).Submit(l.ctx, l.request(2, stubborn))
			returned <- err
		}()
		require.Eventually(t, func() bool { status, _ := l.job(id).Status(l.ctx); return status == "NEW" }, timeout, 5*time.Millisecond)
		return returned
	}
	dropped, next := queue("dropped"), queue("next")
	require.NoError(t, l.job("dropped").Kill(l.ctx))
	require.ErrorContains(t, <-dropped, "was not started")
	assert.Equal(t, "ERROR", l.statuses(l.job("dropped")))

	require.NoError(t, hog.Stop(l.ctx))
	assert.Equal(t, "KILLED KILLED KILLED KILLED", l.statuses(hog))
	require.NoError(t, <-next)
	for range 2 {
		require.NoError(t, l.job("next").Kill(l.ctx))
		assert.Equal(t, "KILLED KILLED KILLED", l.statuses(l.job("next")))
	}
	require.NoError(t, l.job("unknown").Kill(l.ctx))
	assert.Empty(t, l.statuses(l.job("unknown")))
}

func TestBadSubmissionsStartNothing(t *testing.T) {
	l := startLab(t)
	type request = eggrollpb.SubmitJobRequest
	file := func(name string) func(*request) { return func(r *request) { r.Files[name] = nil } }
	zipped := func(folder string, content []byte) func(*request) {
		return func(r *request) { r.ZippedFiles = map[string][]byte{folder: content} }
	}
	for _, bad := range []struct {
		want  string
		spoil func(*request)
	}{
		{"zero ranks", func(r *request) { r.WorldSize = 0 }},
		{"can never start", func(r *request) { r.WorldSize = 5 }},
		{"must be deepspeed", func(r *request) { r.JobType = "spark" }},
		{"has no script", func(r *request) { r.Options = nil }},
		{"not among the job's files", func(r *request) { r.Options[eggroll.ScriptOption] = "../main.sh" }},
		{"must be waiting", func(r *request) { r.ResourceOptions = &eggrollpb.ResourceOptions{ResourceExhaustedStrategy: "soon"} }},
		{"environment variable", func(r *request) { r.EnvironmentVariables = map[string]string{"A=B": ""} }},
		{"NUL byte", func(r *request) { r.CommandArguments = []string{"\x00"} }},
		{"over the limit", func(r *request) { r.Name = strings.Repeat("n", 1<<20) }},
		{`"../x" leaves`, file("../x")},
		{`"/x" leaves`, file("/x")},
		{`"models" is used twice`, file("models")},
		{`".." leaves`, zipped("..", zipOf(t, "x", 0o644, ""))},
		{`"../../x" leaves`, zipped("lib", zipOf(t, "../../x", 0o644, ""))},
		{`"/x" leaves`, zipped("lib", zipOf(t, "/x", 0o644, ""))},
		{"may be outside", zipped("lib", zipOf(t, "link", fs.ModeSymlink, "../../x"))},
		{`"main.sh" is used twice`, zipped(".", zipOf(t, "main.sh", 0o644, ""))},
		{"not a zip archive", zipped("lib", []byte("text"))},
		{"past its limit of 256 MiB", zipped("lib", zipDeclaring(t, codepack.MaxBytes+1))},
		{"past its limit of 256 MiB", zipped("lib", zipDeclaring(t, 1<<63))},
		{"more than 200000 entries", zipped("lib", bytes.Repeat([]byte("PK\x01\x02"), 200_001))},
		{"is damaged", zipped("lib", zipDeclaring(t, 1))},
	} {
		req := l.request(1, "true")
		bad.spoil(req)
		_, err := l.job("bad").Submit(l.ctx, req)
		require.ErrorContains(t, err, bad.want)
	}
	_, err := l.job("../bad").Submit(l.ctx, l.request(1, "true"))
	require.ErrorContains(t, err, "the job's id")
	assert.Empty(t, l.statuses(l.job("bad")))
	good := l.submit("good", l.request(1, "true"))
	first, err := l.store.AwaitJob(l.ctx, &pb.GetJob{Id: good.ID})
	require.NoError(t, err)
	assert.EqualValues(t, 1, first.GetSerial(), "an earlier submission was taken")
}

func TestAMemberThatOtherHostsCanReachTakesNoJobs(t *testing.T) {
	cluster := membertest.Start(t, 1, func(cfg *server.Config) { cfg.GuardsJobs = true })
	conn := membertest.Dial(t, cluster.Endpoints()[0])
	l := &lab{conn: conn}
	_, err := l.job("open").Submit(t.Context(), l.request(1, "true"))
	require.ErrorContains(t, err, "--unsafe-open-jobs")
}
