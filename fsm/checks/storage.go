package checks

import (
	"path"
	"slices"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	minSyncMillis = 100
	maxSyncMillis = 24 * 60 * 60 * 1000
)

// StorageFields has the fields that each type of storage takes, as a job file spells them.
var StorageFields = map[string][]string{
	"shared_fs": {"host_path", "storage_path"},
	"s3":        {"bucket", "prefix", "endpoint_url", "region", "access_key", "secret_key"},
	"gcs":       {"bucket", "prefix"},
	"azure":     {"container", "prefix", "account_url", "connection_string", "credential"},
	"hdfs":      {"hdfs_url", "hdfs_path", "user"},
}

// ValidateStorage checks a checkpoint_storage block together with its secrets.
func ValidateStorage(s *pb.CheckpointStorage, secrets map[string]string) *pb.Error {
	var v validator
	v.storage(s, secrets)
	return v.failure
}

func (v *validator) storageFail(format string, args ...any) {
	v.fail(pb.Code_CODE_INVALID, "checkpoint_storage"+format, args...)
}

// storage quotes no URL and no credential in its errors.
func (v *validator) storage(s *pb.CheckpointStorage, secrets map[string]string) {
	const types = "shared_fs, s3, gcs, azure or hdfs"
	own, known := StorageFields[s.GetType()]
	if s.GetType() == "" {
		v.storageFail(" needs a type: %s", types)
	} else if !known {
		v.storageFail(".type %q is unknown; choose %s", s.GetType(), types)
	}
	for _, field := range []struct {
		name, value string
		required    bool
		check       func(name, value string)
	}{
		{"host_path", s.GetHostPath(), true, v.absolutePath},
		{"storage_path", s.GetStoragePath(), false, func(_, value string) { v.storagePath(s.GetHostPath(), value) }},
		{"bucket", s.GetBucket(), true, v.bucket},
		{"container", s.GetContainer(), true, v.bucket},
		{"prefix", s.GetPrefix(), false, v.storagePrefix},
		{"endpoint_url", s.GetEndpointUrl(), false, v.storageURL},
		{"account_url", s.GetAccountUrl(), false, v.storageURL},
		{"hdfs_url", s.GetHdfsUrl(), true, v.nameNodes},
		{"hdfs_path", s.GetHdfsPath(), true, v.absolutePath},
		{name: "region", value: s.GetRegion()},
		{name: "user", value: s.GetUser()},
		{name: "access_key", value: secrets[pb.SecretAccessKey]},
		{name: "secret_key", value: secrets[pb.SecretSecretKey]},
		{name: "connection_string", value: secrets[pb.SecretConnectionString]},
		{name: "credential", value: secrets[pb.SecretCredential]},
	} {
		switch applies := slices.Contains(own, field.name); {
		case field.value == "" && applies && field.required:
			v.storageFail(" of type %s needs %s", s.GetType(), field.name)
		case field.value == "":
		case !applies:
			v.storageFail(".%s does not apply to the type %s", field.name, s.GetType())
		case field.check != nil:
			field.check(field.name, field.value)
		}
	}
	switch connects := secrets[pb.SecretConnectionString] != ""; {
	case (secrets[pb.SecretAccessKey] == "") != (secrets[pb.SecretSecretKey] == ""):
		v.storageFail(" needs both access_key and secret_key, or neither")
	case s.GetType() == "azure" && !connects && s.GetAccountUrl() == "":
		v.storageFail(" of type azure needs connection_string or account_url")
	case connects && s.GetAccountUrl() != "":
		v.storageFail(" takes connection_string or account_url, not both")
	case connects && secrets[pb.SecretCredential] != "":
		v.storageFail(".credential goes with account_url, not with connection_string")
	}
	if period := s.GetSyncPeriodMs(); period != 0 && (period < minSyncMillis || period > maxSyncMillis) {
		v.storageFail(".sync_period must be from 100ms to 24h")
	}
}

func (v *validator) absolutePath(name, value string) {
	if !path.IsAbs(value) {
		v.storageFail(".%s %q must be an absolute path", name, value)
	}
}

func (v *validator) storagePath(host, value string) {
	at := path.Join(host, value)
	if path.IsAbs(value) {
		at = path.Clean(value)
	}
	if !strings.HasPrefix(at+"/", strings.TrimSuffix(path.Clean(host), "/")+"/") {
		v.storageFail(".storage_path %q is outside host_path %q", value, host)
	}
}

func (v *validator) bucket(name, value string) {
	if len(value) > 255 || !isWord(value, "$", "._-") {
		v.storageFail(".%s must be a bare name, with no scheme; put a folder in prefix", name)
	}
}

func (v *validator) storagePrefix(name, value string) {
	if slices.Contains(strings.Split(value, "/"), "..") {
		v.storageFail(`.%s %q cannot have ".." in it`, name, value)
	}
}

func (v *validator) storageURL(name, value string) {
	if strings.ContainsAny(value, "?#") || !isHTTPURL(value) {
		v.storageFail(".%s must be a URL that begins with http:// or https://, without a user, a password or a query",
			name)
	}
}

func (v *validator) nameNodes(name, value string) {
	for node := range strings.SplitSeq(value, ";") {
		v.storageURL(name, node)
	}
}
