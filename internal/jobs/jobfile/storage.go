package jobfile

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/muster/muster/fsm/checks"
	pb "github.com/muster/muster/proto/muster/v1"
)

const storageKey = "checkpoint_storage"

// determinedOnly are about Determined's containers, and its deleting of checkpoints.
var determinedOnly = []string{
	"propagation", "container_path", "checkpoint_path", "tensorboard_path", "save_experiment_best", "save_trial_best",
	"save_trial_latest",
}

// plainWord is what an error may quote from this block. A typo can put a credential anywhere.
var plainWord = regexp.MustCompile(`^[A-Za-z][a-z0-9_-]{0,23}$`)

// ReadStorage reads only the checkpoint_storage block of a file, which need not be a job file.
func ReadStorage(name string) (_ *pb.CheckpointStorage, secrets map[string]string, _ error) {
	from, err := os.Open(name)
	if err != nil {
		return nil, nil, err
	}
	defer from.Close()
	top, _, err := readDocument(name, from)
	if err != nil {
		return nil, nil, err
	}
	block, ok := top.find(storageKey)
	if !ok {
		return nil, nil, fmt.Errorf("%s has no %s block", name, storageKey)
	}
	f := &File{Spec: &pb.JobSpec{}}
	if f.storage(block); len(top.errors) > 0 {
		return nil, nil, errors.New(strings.Join(locate(name, top.errors), "\n"))
	}
	return f.Spec.GetCheckpointStorage(), f.Spec.GetSecrets(), nil
}

func (f *File) storage(v value) {
	before := len(v.errors)
	if v.node.Kind != yaml.MappingNode {
		v.errorf("%s must be lines of `key: value`, beginning with a type", v.path)
		return
	}
	for entry := range v.entries() {
		if !plainWord.MatchString(entry.key) {
			entry.errorf("%s has a key that is not a plain word; write `key: value`, with the space", v.path)
			return
		}
	}
	s, secrets := &pb.CheckpointStorage{}, map[string]string{}
	trimmed := func(v value) string { return strings.TrimSpace(v.text()) }
	slashed := func(v value) string { return strings.TrimSpace(v.slashed()) }
	secret := func(v value) {
		if text := trimmed(v); text != "" {
			secrets[v.path] = text
		}
	}
	known := keys{
		"type": into(&s.Type, func(v value) string {
			return v.oneOf(slices.Sorted(maps.Keys(checks.StorageFields))...)
		}),
		"host_path":         into(&s.HostPath, slashed),
		"storage_path":      into(&s.StoragePath, slashed),
		"bucket":            into(&s.Bucket, trimmed),
		"prefix":            into(&s.Prefix, slashed),
		"endpoint_url":      into(&s.EndpointUrl, trimmed),
		"region":            into(&s.Region, trimmed),
		"access_key":        secret,
		"secret_key":        secret,
		"container":         into(&s.Container, trimmed),
		"account_url":       into(&s.AccountUrl, trimmed),
		"connection_string": secret,
		"credential":        secret,
		"hdfs_url":          into(&s.HdfsUrl, trimmed),
		"hdfs_path":         into(&s.HdfsPath, slashed),
		"user":              into(&s.User, trimmed),
		"experiment":        into(&s.Experiment, trimmed),
		"trial":             into(&s.Trial, trimmed),
		"sync_period":       into(&s.SyncPeriodMs, value.milliseconds),
	}
	var ignored []string
	for _, key := range determinedOnly {
		known[key] = func(value) { ignored = append(ignored, key) }
	}
	if v.block(known); len(ignored) > 0 {
		v.warnf("ignoring what only Determined uses: %s", strings.Join(ignored, ", "))
	}
	// Azure's portal gives a SAS token as part of the account's URL.
	if account, token, signed := strings.Cut(s.AccountUrl, "?"); signed && secrets[pb.SecretCredential] == "" {
		s.AccountUrl, secrets[pb.SecretCredential] = account, token
	}
	if err := checks.ValidateStorage(s, secrets); err != nil && len(v.errors) == before {
		v.errorf("%s", err.GetMessage())
	}
	f.Spec.CheckpointStorage, f.Spec.Secrets = s, secrets
}
