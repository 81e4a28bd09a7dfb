package clustertest

import (
	"bytes"
	"debug/buildinfo"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/jobfile"
	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestMusterLinksNoCloudSDK(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	info, err := buildinfo.ReadFile(binary(t))
	require.NoError(t, err)
	require.NotEmpty(t, info.Deps)
	for _, module := range info.Deps {
		assert.NotRegexp(t, `(?i)gocloud|/aws/|/azure|cloud\.google|golang\.org/api$`, module.Path)
	}
}

// storageJob ends when the test opens the gate "end". Until then it has written half of its events.
const storageJob = `name: %s
experiment_name: vision/2
environment_variables: {DIR: %q}
command: |
  mkdir -p $MUSTER_TENSORBOARD_DIR/train outputs
  events=$MUSTER_TENSORBOARD_DIR/train/events.out.tfevents.1
  head -c 1000 $DIR/events/* >$events
  echo first >$MUSTER_MODELS_DIR/last.pt
  env
  until [ -e $DIR/end ]; do sleep 0.2; done
  tail -c +1001 $DIR/events/* >>$events
  echo final >$MUSTER_MODELS_DIR/last.pt
  echo 0.93 >$MUSTER_RESULT_DIR/score
  echo logged >$MUSTER_LOGS_DIR/INFO.log
  echo plot >outputs/plot.svg
checkpoint_storage: {%s, sync_period: 500ms}
`

// storageFile writes a file that has only a block.
func storageFile(t *testing.T, block string) string {
	path := filepath.Join(t.TempDir(), "storage.yml")
	require.NoError(t, os.WriteFile(path, []byte("checkpoint_storage: {"+block+"}"), 0o600))
	return path
}

func openStorage(t *testing.T, block string) storage.Store {
	parsed, secrets, err := jobfile.ReadStorage(storageFile(t, block))
	require.NoError(t, err)
	store, err := storage.Open(t.Context(), storage.Config{Block: parsed, Secrets: secrets, Trusted: true})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

func musterSync(args ...string) *exec.Cmd {
	return exec.Command(filepath.Join(binaryDir, "muster-sync"), args...)
}

func assertNoCredential(t *testing.T, where, text string) {
	t.Helper()
	for _, secret := range []string{s3AccessKey, "OfTheTest", azureKey[:20]} {
		assert.NotContains(t, text, secret, where)
	}
}

func assertFiles(t *testing.T, dir string, want map[string]string) {
	t.Helper()
	for name, content := range want {
		got, err := os.ReadFile(filepath.Join(dir, name))
		assert.NoError(t, err)
		assert.Equal(t, content, string(got), name)
	}
}

// The servers take long to start, so one test has all that needs them.
func TestEveryStorage(t *testing.T) {
	needs.Integration(t)
	python := filepath.Join(needs.Frameworks(t, "tensorboard"), "python")
	binary(t)
	require.NoError(t, buildSync())
	withoutClouds(t)
	t.Setenv("PATH", binaryDir+":"+os.Getenv("PATH"))
	azure, accountURL := azuriteServer(t)
	s3, filerURL := seaweedServer(t)
	hdfs := hdfsServer(t, "hdfs", false)
	servers := []storageServer{sharedFSServer(t), s3, gcsServer(t), azure, hdfs, hdfsServer(t, "httpfs", true)}
	// These two have their credentials from the environment, which must name their servers.
	s3URL := strings.Split(s3.block, "'")[1]
	credentials := []string{
		"AWS_ACCESS_KEY_ID=" + s3AccessKey, "AWS_SECRET_ACCESS_KEY=" + s3SecretKey, "AZURE_STORAGE_KEY=" + azureKey,
		"MUSTER_TRUSTED_STORAGE_URLS=" + s3URL + "," + accountURL,
	}
	keyless, _, _ := strings.Cut(s3.block, ", access_key")
	account := "type: azure, container: runs, account_url: " + accountURL
	jobs := append(slices.Clone(servers), storageServer{name: "s3-env", block: keyless},
		storageServer{name: "azure-env", block: account})

	f := startFleet(t, credentials...)
	start(t, exec.Command(python, "testdata/events.py", "write", filepath.Join(f.dir, "events"))).succeed()
	files := map[string]string{}
	for _, job := range jobs {
		files[job.name] = filepath.Join(t.TempDir(), "job.yml")
		require.NoError(t, os.WriteFile(files[job.name], fmt.Appendf(nil, storageJob, job.name, f.dir, job.block),
			0o600))
		f.submitFile(files[job.name])
	}
	note := func(job *pb.Job) string { return job.GetTasks()[0].GetStatus().GetStorageNote() }
	clusterID, _, _ := f.store.Identity()
	events := func(job string) string {
		return fmt.Sprintf("%016x/tensorboard/experiment/vision%%2F2/trial/%s", clusterID, job)
	}

	t.Log("an outage shows on each job, which runs on, and no credential does")
	for _, job := range jobs {
		f.awaitJob(job.name, func(job *pb.Job) bool { return len(job.GetTasks()) > 0 && note(job) != "" })
		shown := start(t, f.muster("job", "show", job.name)).succeed()
		assert.Regexp(t, `(?s)State: +running.*`+events(job.name)+`\n.*storage is failing.*(connection refused|no such file|StandbyException)`, shown)
		assertNoCredential(t, "job show", shown+start(t, f.muster("job", "show", job.name, "--json")).succeed())
		assertNoCredential(t, "a dry run", start(t, f.muster("job", "submit", files[job.name], "--dry-run")).succeed())
	}
	assertNoCredential(t, "job list", start(t, f.muster("job", "list", "--json")).succeed())
	for _, server := range servers {
		server.start()
	}
	for _, server := range servers {
		eventually(t, server.name+" is up", server.ready)
	}

	stores := map[string]storage.Store{}
	for _, server := range servers {
		stores[server.name] = openStorage(t, server.block)
		t.Run(server.name, func(t *testing.T) { checkStore(t, stores[server.name]) })
	}
	eventually(t, "S3 has no parts of abandoned uploads", func() bool {
		uploads := run(t, exec.Command(needs.Program(t, "curl"), "-s", "-H", "Accept: application/json",
			filerURL+"/buckets/runs/.uploads/"))
		return uploads.status == 0 && !strings.Contains(uploads.stdout, "FullPath")
	})
	t.Run("credentials", func(t *testing.T) {
		for block, refusal := range map[string]string{
			account + ", credential: " + azureKey:                                   "",
			strings.Replace(account, "url: ", "url: '", 1) + "?" + azureSAS() + "'": "",
			account: "needs the block's credential or AZURE_STORAGE_KEY",
			account + ", credential: " + azureKey[:24]:              "403 AuthorizationFailure",
			strings.Replace(s3.block, "OfTheTest", "OfTheTest2", 1): "SignatureDoesNotMatch",
			strings.Replace(hdfs.block, hdfsUser, "stranger", 1):    "AccessControlException",
		} {
			err := openStorage(t, block).Put(testContext(t), "probe", 1, strings.NewReader("x"))
			if refusal == "" {
				assert.NoError(t, err, block)
			} else if assert.ErrorContains(t, err, refusal, block) {
				assertNoCredential(t, "an error", err.Error())
			}
		}
	})

	t.Log("events arrive while the jobs run, and the rest when they end")
	for _, job := range jobs {
		store := stores[strings.TrimSuffix(job.name, "-env")]
		eventually(t, job.name+" has stored its events", func() bool {
			found, err := store.List(testContext(t), events(job.name))
			require.NoError(t, err)
			return len(found) == 1 && found[0].Size == 1000
		})
	}
	f.open("end")
	for _, job := range jobs {
		f.awaitEnd(job.name, pb.JobState_JOB_STATE_SUCCEEDED)
		eventually(t, job.name+" is saved", func() bool {
			return note(f.awaitJob(job.name,
				func(*pb.Job) bool { return true })) == pb.StorageSaved
		})
	}

	t.Log("they download without their nodes")
	for _, a := range f.agents {
		a.Kill()
		assertNoCredential(t, "an agent's log", a.Output())
		require.NoError(t, os.RemoveAll(a.workDir))
	}
	out, downloads := t.TempDir(), map[string]*process{}
	for _, job := range jobs {
		cmd := f.muster("job", "download", job.name, "--output", filepath.Join(out, job.name))
		if job.name == "s3" || job.name == "azure" {
			cmd.Args = append(cmd.Args, "--storage", files[job.name])
		} else {
			withEnv(cmd, credentials...)
		}
		downloads[job.name] = start(t, cmd)
	}
	uninformed := start(t, f.muster("job", "download", "azure", "--output", t.TempDir()))
	read := exec.Command(python, "testdata/events.py", "read")
	for _, job := range jobs {
		dir := filepath.Join(out, "events", job.name)
		start(t, withEnv(musterSync("down", events(job.name), dir, "--storage", files[job.name]),
			credentials...)).succeed()
		read.Args = append(read.Args, dir)
	}
	assert.Equal(t, strings.Repeat("train 100 2475.0\n", len(jobs)), start(t, read).succeed(),
		"as TensorBoard reads them")
	for name, download := range downloads {
		download.succeed()
		rank := filepath.Join(out, name, "rank-0")
		assertFiles(t, rank, map[string]string{"models/last.pt": "final\n", "result/score": "0.93\n",
			"logs/INFO.log": "logged\n", "outputs/plot.svg": "plot\n"})
		assert.FileExists(t, filepath.Join(rank, "tensorboard/train/events.out.tfevents.1"))
		printed, err := os.ReadFile(filepath.Join(rank, "user_logs/std_log_process_0.txt"))
		require.NoError(t, err)
		assert.Contains(t, string(printed), "MUSTER_JOB_ID="+name)
		assertNoCredential(t, "a job's environment", string(printed))
	}
	failed := uninformed.wait()
	assert.Equal(t, 1, failed.status)
	assert.Contains(t, failed.stderr, "set AZURE_STORAGE_CONNECTION_STRING")
}

// checkStore holds a storage to what storage.Store promises.
func checkStore(t *testing.T, store storage.Store) {
	ctx := testContext(t)
	large := make([]byte, 17<<20) // three parts
	_, _ = rand.NewChaCha8([32]byte{}).Read(large)
	want := map[string][]byte{"empty": {}, "large": large, "odd/a b+c%2F;é#?&=.txt": []byte("odd"),
		"small": []byte("new")}
	require.NoError(t, store.Put(ctx, "check/small", 9, strings.NewReader("to replace")))
	require.NoError(t, store.Put(ctx, "checked", 1, strings.NewReader("a neighbour")))
	for name, content := range want {
		require.NoError(t, store.Put(ctx, "check/"+name, int64(len(content)), bytes.NewReader(content)), name)
	}
	for _, key := range []string{"check/small", "check/never"} {
		for _, sent := range []int{100, len(large)} {
			cut := io.MultiReader(bytes.NewReader(large[:sent]), iotest.ErrReader(io.ErrUnexpectedEOF))
			require.Error(t, store.Put(ctx, key, int64(len(large)), cut))
		}
	}
	found, err := store.List(ctx, "check")
	require.NoError(t, err)
	require.Len(t, found, len(want), "%v", found)
	for _, object := range found {
		var got bytes.Buffer
		require.NoError(t, store.Get(ctx, "check/"+object.Name, &got))
		assert.Contains(t, want, object.Name)
		assert.True(t, bytes.Equal(want[object.Name], got.Bytes()), object.Name)
		assert.EqualValues(t, got.Len(), object.Size, object.Name)
	}
	assert.Error(t, store.Get(ctx, "check/never", io.Discard))
	found, err = store.List(ctx, "nowhere")
	assert.NoError(t, err)
	assert.Empty(t, found)
}
