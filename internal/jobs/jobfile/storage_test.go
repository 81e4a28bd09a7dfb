package jobfile

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

const beforeStorage = "command: train\ncheckpoint_storage: "

func TestStorageBlocks(t *testing.T) {
	for block, want := range map[string]*pb.JobSpec{
		`{type: Shared_FS, host_path: /mnt/, storage_path: /mnt/a, experiment: e, trial: 7, sync_period: 1m}`: {
			CheckpointStorage: &pb.CheckpointStorage{
				Type: "shared_fs", HostPath: "/mnt/", StoragePath: "/mnt/a", Experiment: "e", Trial: "7",
				SyncPeriodMs: 60_000,
			},
		},
		`{type: s3, bucket: b, prefix: p, endpoint_url: "http://s3:9000", region: r, access_key: id, secret_key: " hunter2 "}`: {
			CheckpointStorage: &pb.CheckpointStorage{
				Type: "s3", Bucket: "b", Prefix: "p", EndpointUrl: "http://s3:9000", Region: "r",
			},
			Secrets: map[string]string{pb.SecretAccessKey: "id", pb.SecretSecretKey: "hunter2"},
		},
		`{type: gcs, bucket: b, prefix: null}`: {CheckpointStorage: &pb.CheckpointStorage{Type: "gcs", Bucket: "b"}},
		`{type: azure, container: c, connection_string: hunter2}`: {
			CheckpointStorage: &pb.CheckpointStorage{Type: "azure", Container: "c"},
			Secrets:           map[string]string{pb.SecretConnectionString: "hunter2"},
		},
		`{type: azure, container: c, account_url: "https://a.example/?sv=1&sig=hunter2"}`: {
			CheckpointStorage: &pb.CheckpointStorage{Type: "azure", Container: "c", AccountUrl: "https://a.example/"},
			Secrets:           map[string]string{pb.SecretCredential: "sv=1&sig=hunter2"},
		},
		`{type: hdfs, hdfs_url: "http://a:9870;http://b:9870", hdfs_path: /p, user: u}`: {
			CheckpointStorage: &pb.CheckpointStorage{
				Type: "hdfs", HdfsUrl: "http://a:9870;http://b:9870", HdfsPath: "/p", User: "u",
			},
		},
	} {
		f := mustRead(t, beforeStorage+block)
		want.Command, want.Resources = "train", &pb.JobResources{InstanceCount: 1}
		assertSpec(t, want, f.Spec)
		assert.Empty(t, f.Warnings)
	}
	assert.Equal(t, []string{"/lab/job.yml: line 2: ignoring what only Determined uses: save_trial_best, propagation"},
		mustRead(t,
			beforeStorage+"{type: shared_fs, host_path: /mnt, save_trial_best: 1, propagation: rprivate}").Warnings)
}

func TestAWrongStorageBlockIsRefusedByNameAndQuotesNoCredential(t *testing.T) {
	for block, want := range map[string]string{
		`{bucket: b}`:                        "checkpoint_storage needs a type",
		`{type: ftp}`:                        `checkpoint_storage.type must be one of azure, gcs, hdfs, s3, shared_fs, not "ftp"`,
		`AccountKey=hunter2`:                 "must be lines of `key: value`",
		`{type: s3, secret_key:hunter2}`:     "has a key that is not a plain word",
		`{type: s3, buckit: b}`:              `did you mean "bucket"`,
		`{type: s3}`:                         "of type s3 needs bucket",
		`{type: gcs}`:                        "of type gcs needs bucket",
		`{type: shared_fs}`:                  "of type shared_fs needs host_path",
		`{type: hdfs, hdfs_path: /p}`:        "needs hdfs_url",
		`{type: azure, credential: hunter2}`: "needs container",
		`{type: azure, container: c}`:        "needs connection_string or account_url",
		`{type: s3, bucket: "s3://b/p"}`:     "bucket must be a bare name",
		`{type: shared_fs, host_path: mnt}`:  `host_path "mnt" must be an absolute path`,

		`{type: shared_fs, host_path: /mnt, storage_path: a/../../x}`: `storage_path "a/../../x" is outside host_path "/mnt"`,
		`{type: shared_fs, host_path: /mnt, storage_path: /mnt2}`:     "is outside host_path",
		`{type: azure, container: c, connection_string: hunter2, account_url: "http://a"}`: "connection_string or " +
			"account_url, not both",
		`{type: azure, container: c, connection_string: hunter2, credential: hunter2}`: "credential goes with " +
			"account_url",
		`{type: azure, container: c, account_url: "AccountKey=hunter2"}`: "account_url must be a URL",
		`{type: s3, bucket: b, secret_key: hunter2}`: "both access_key and " +
			"secret_key",
		`{type: s3, bucket: b, endpoint_url: "http://me:hunter2@s3"}`: "without a user, a " +
			"password or a query",
		`{type: gcs, bucket: b, secret_key: hunter2}`: "secret_key does not " +
			"apply to the type gcs",
		`{type: gcs, bucket: b, prefix: ../p}`: `prefix "../p" cannot have ".."`,
		`{type: gcs, bucket: b, sync_period: 1ms}`: "sync_period must be " +
			"from 100ms to 24h",
		`{type: hdfs, hdfs_url: "hdfs://a:8020", hdfs_path: /p}`: "hdfs_url must be a URL " +
			"that begins with http",
		`{type: hdfs, hdfs_url: "http://a", hdfs_path: p}`: `hdfs_path "p" must be an absolute path`,
	} {
		_, err := read(beforeStorage + block)
		require.ErrorContains(t, err, want, block)
		assert.Contains(t, err.Error(), "line 2: ")
		assert.NotContains(t, err.Error(), "hunter2")
	}
	// A program's submission meets the same checks.
	spec := mustRead(t, "command: train").Spec
	spec.CheckpointStorage = &pb.CheckpointStorage{Type: "ftp"}
	assert.ErrorContains(t, request.Validate(ops.SubmitJob(spec)), `checkpoint_storage.type "ftp" is unknown`)
}
