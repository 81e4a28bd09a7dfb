package storage

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

// silent never answers.
type silent struct{ Store }

func (silent) Get(ctx context.Context, _ string, _ io.Writer) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestASilentStorageIsGivenUp(t *testing.T) {
	defer func(was time.Duration) { stallLimit = was }(stallLimit)
	stallLimit = time.Millisecond
	store, err := OpenWith(t.Context(), Config{}, func(context.Context, Config) (Store, error) { return silent{}, nil })
	require.NoError(t, err)
	assert.EqualError(t, store.Get(t.Context(), "a", io.Discard), "the storage has not answered for 1ms")
}

func TestErrorsLoseTheirCredentials(t *testing.T) {
	t.Setenv("AWS_SECRET_ACCESS_KEY", "from/env")
	c := newCensor(Config{Secrets: map[string]string{pb.SecretConnectionString: "AccountName=lab;AccountKey=k+y=="}})
	assert.EqualError(t, c.clean(errors.New("lab: k+y== or k%2By%3D%3D,\n\tfrom/env at http://a/b?sv=1&sig=other&x")),
		"lab: [hidden] or [hidden], [hidden] at http://a/b?sv=1&sig=[hidden]&x")
}

// The stand-in for muster-sync shows what other processes could read of it.
func TestTheHelperIsStartedWithNoCredential(t *testing.T) {
	cfg, dir := Config{Block: &pb.CheckpointStorage{Type: "s3"},
		Secrets: map[string]string{pb.SecretSecretKey: "hunter2"}}, t.TempDir()
	t.Setenv("PATH", dir)
	t.Setenv("AWS_SECRET_ACCESS_KEY", "hunter3")
	_, err := Open(t.Context(), cfg)
	require.EqualError(t, err, "storage of type s3 needs the program muster-sync, beside muster or on PATH")

	script := "#!/bin/sh\n{ echo \"$@\"; export -p; [ -S /dev/stdin ] && echo socket; } >\"$0.seen\"\nread -r " +
		"greeting\n"
	require.NoError(t, os.WriteFile(filepath.Join(dir, helperName), []byte(script), 0o700))
	store, err := Open(t.Context(), cfg)
	if err == nil {
		assert.Error(t, store.Put(t.Context(), "a", 0, strings.NewReader("")), "a helper that dies has stored nothing")
		require.NoError(t, store.Close())
	}
	seen, err := os.ReadFile(filepath.Join(dir, helperName+".seen"))
	require.NoError(t, err)
	assert.True(t, strings.HasPrefix(string(seen), "serve\n"))
	assert.NotContains(t, string(seen), "hunter")
	assert.True(t, strings.HasSuffix(string(seen), "\nsocket\n"), "others can open a pipe through /proc")
}

func TestPaths(t *testing.T) {
	for want, block := range map[string]*pb.CheckpointStorage{
		"/mnt":                    {Type: "shared_fs", HostPath: "/mnt/"},
		"/mnt/a":                  {Type: "shared_fs", HostPath: "/mnt", StoragePath: "/mnt/a/"},
		"/mnt/b":                  {Type: "shared_fs", HostPath: "/mnt", StoragePath: "../mnt/b"},
		"/c":                      {Type: "shared_fs", HostPath: "/", StoragePath: "c"},
		"s3://b/p":                {Type: "s3", Bucket: "b", Prefix: "/p/"},
		"az://c":                  {Type: "azure", Container: "c"},
		"webhdfs://a:9870/p/runs": {Type: "hdfs", HdfsUrl: "http://a:9870/;http://b", HdfsPath: "/p/runs"},
	} {
		assert.Equal(t, want, Config{Block: block}.String())
	}
	layout := Layout{0xabc, &pb.Job{Serial: 7, Spec: &pb.JobSpec{Id: "a"}}}
	assert.Equal(t, "0000000000000abc/tensorboard/experiment/default/trial/a", layout.TensorBoard())
	layout.Job.Spec.ExperimentName, layout.Job.Spec.CheckpointStorage = "..", &pb.CheckpointStorage{Trial: "x/y: z"}
	assert.Equal(t, "0000000000000abc/outputs/experiment/.%2E/trial/x%2Fy%3A%20z/7/n1", layout.Node("n1"))
	long := strings.Repeat("é", 200)
	assert.Len(t, segment(long), 200)
	assert.NotEqual(t, segment(long), segment(long+"2"))
}

func TestTheWatchdogDoesNotCountAPauseOfTheProcess(t *testing.T) {
	ctx, expired := context.WithCancelCause(t.Context())
	_, stop := Watchdog(2*time.Second, expired)
	defer stop()
	pause := exec.Command("sh", "-c", "kill -STOP $0; sleep 2.2; kill -CONT $0; sleep 0.1", strconv.Itoa(os.Getpid()))
	require.NoError(t, pause.Run())
	assert.NoError(t, context.Cause(ctx))
}
