package clustertest

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/util/ports"
)

const (
	s3AccessKey = "AKIDMUSTERTEST"
	s3SecretKey = "s3/Secret+OfTheTest"
	azureKey    = "YXp1cmUgc2VjcmV0IG9mIHRoZSB0ZXN0Pz4/"
)

// storageServer is one kind of storage on loopback, which is down until it is started.
type storageServer struct {
	name string
	// block is the body of a checkpoint_storage block, in YAML's flow style.
	block string
	start func()
	// ready makes the bucket, and reports whether it is there.
	ready func() bool
}

var buildSync = sync.OnceValue(func() error {
	if output, err := exec.Command("go", "build", "-o", binaryDir,
		moduleRoot+"/cmd/muster-sync").CombinedOutput(); err != nil {
		return fmt.Errorf("build muster-sync: %w\n%s", err, output)
	}
	return nil
})

// withoutClouds gives this process and its children no credentials, and no way
// to a cloud or its metadata service: whatever is not for loopback meets a dead proxy.
func withoutClouds(t *testing.T) {
	for _, setting := range os.Environ() {
		name, _, _ := strings.Cut(setting, "=")
		if prefix, _, _ := strings.Cut(name, "_"); prefix == "AWS" || prefix == "AZURE" || prefix == "GOOGLE" {
			t.Setenv(name, "")
		}
	}
	dead := reservePort(t).Addr
	for name, value := range map[string]string{
		"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull,
		"GCE_METADATA_HOST": dead, "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
		"HTTP_PROXY": "http://" + dead, "HTTPS_PROXY": "http://" + dead, "NO_PROXY": "127.0.0.1",
		"XDG_CACHE_HOME": t.TempDir(),
	} {
		t.Setenv(name, value)
	}
}

func reservePort(t *testing.T) *ports.Port {
	port, err := ports.Reserve()
	require.NoError(t, err)
	t.Cleanup(port.Release)
	return port
}

// answersWell takes "already exists" for success, since an agent's upload can be the first to make a bucket.
func answersWell(t *testing.T, method, at, body string) bool {
	req, err := http.NewRequestWithContext(testContext(t), method, at, strings.NewReader(body))
	require.NoError(t, err)
	resp, err := http.DefaultClient.Do(req)
	return err == nil && resp.Body.Close() == nil &&
		(resp.StatusCode < http.StatusMultipleChoices || resp.StatusCode == http.StatusConflict)
}

func sharedFSServer(t *testing.T) storageServer {
	mount := filepath.Join(t.TempDir(), "mount")
	return storageServer{
		"shared_fs", fmt.Sprintf("type: shared_fs, host_path: %q, storage_path: team/runs", mount),
		func() {}, func() bool { return os.Mkdir(mount, 0o700) == nil },
	}
}

func seaweedServer(t *testing.T) (_ storageServer, filerURL string) {
	program, dir, s3, filer := needs.Program(t, "weed"), t.TempDir(), reservePort(t), reservePort(t)
	identities := filepath.Join(dir, "s3.json")
	require.NoError(t, os.WriteFile(identities, fmt.Appendf(nil,
		`{"identities": [{"name": "test", "actions": ["Admin"], "credentials": [{"accessKey": %q, "secretKey": %q}]}]}`, s3AccessKey, s3SecretKey), 0o600))
	args := []string{
		"server", "-dir=" + dir, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false",
		"-master.volumeSizeLimitMB=256",
		"-master.electionTimeout=200ms", "-master.heartbeatInterval=50ms", "-volume.max=32", "-volume.minFreeSpace=0",
		"-s3", "-s3.config=" + identities, "-s3.port.iceberg=0", fmt.Sprint("-s3.port=", s3.Number),
		fmt.Sprint("-filer.port=", filer.Number),
	}
	used := []*ports.Port{s3, filer}
	for _, flag := range []string{"master.port", "master.port.grpc", "volume.port", "volume.port.grpc",
		"filer.port.grpc", "s3.port.grpc"} {
		port := reservePort(t)
		args, used = append(args, fmt.Sprintf("-%s=%d", flag, port.Number)), append(used, port)
	}
	t.Cleanup(func() { // it names a socket after each port, and leaves them behind
		for _, port := range used {
			sockets, _ := filepath.Glob(fmt.Sprintf("/tmp/seaweedfs-*-%d.sock", port.Number))
			for _, socket := range sockets {
				_ = os.Remove(socket)
			}
		}
	})
	return storageServer{
		"s3", fmt.Sprintf("type: s3, bucket: runs, prefix: /team/, endpoint_url: 'http://%s', access_key: %s, "+
			"secret_key: %q", s3.Addr, s3AccessKey, s3SecretKey),
		func() { start(t, exec.Command(program, args...)) },
		func() bool {
			return answersWell(t, http.MethodGet, "http://"+s3.Addr+"/status", "") &&
				answersWell(t, http.MethodPost, "http://"+filer.Addr+"/buckets/runs/", "")
		},
	}, "http://" + filer.Addr
}

// gcsServer is found through the environment, as Google's SDK has it.
func gcsServer(t *testing.T) storageServer {
	program, port := needs.Program(t, "fake-gcs-server"), reservePort(t)
	t.Setenv("STORAGE_EMULATOR_HOST", port.Addr)
	return storageServer{
		"gcs", "type: gcs, bucket: runs",
		func() {
			start(t, exec.Command(program, "-scheme=http", "-host=127.0.0.1", "-port="+strconv.Itoa(port.Number),
				"-backend=memory", "-external-url=http://"+port.Addr, "-log-level=error"))
		},
		func() bool {
			return answersWell(t, http.MethodPost, "http://"+port.Addr+"/storage/v1/b", `{"name": "runs"}`)
		},
	}
}

// azureSAS returns a token for all of the account "lab".
func azureSAS() string {
	const permissions, services, types, expiry, version = "rwlc", "b", "sco", "2200-01-01T00:00:00Z", "2019-12-12"
	key, _ := base64.StdEncoding.DecodeString(azureKey)
	signature := hmac.New(sha256.New, key)
	signature.Write([]byte(strings.Join([]string{"lab", permissions, services, types, "", expiry, "", "", version,
		""}, "\n")))
	return url.Values{
		"sp": {permissions}, "ss": {services}, "srt": {types}, "se": {expiry}, "sv": {version},
		"sig": {base64.StdEncoding.EncodeToString(signature.Sum(nil))},
	}.Encode()
}

func azuriteServer(t *testing.T) (_ storageServer, accountURL string) {
	program, port := needs.Program(t, "azurite-blob"), reservePort(t)
	accountURL = "http://" + port.Addr + "/lab"
	return storageServer{
		"azure", fmt.Sprintf("type: azure, container: runs, connection_string: "+
			"'AccountName=lab;AccountKey=%s;BlobEndpoint=%s'", azureKey, accountURL),
		func() {
			start(t, withEnv(exec.Command(program, "--blobHost", "127.0.0.1", "--blobPort", strconv.Itoa(port.Number),
				"--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"),
				"AZURITE_ACCOUNTS=lab:"+azureKey))
		},
		func() bool {
			return answersWell(t, http.MethodPut, accountURL+"/runs?restype=container&"+azureSAS(), "")
		},
	}, accountURL
}

// hdfsServer is two name nodes, of which the first is on standby.
func hdfsServer(t *testing.T, name string, gateway bool) storageServer {
	standby, port := httptest.NewServer(webHDFS{standby: true}), reservePort(t)
	t.Cleanup(standby.Close)
	active := &http.Server{Handler: webHDFS{dir: t.TempDir(), gateway: gateway}}
	t.Cleanup(func() { _ = active.Close() })
	return storageServer{
		name, fmt.Sprintf("type: hdfs, hdfs_url: '%s;http://%s', hdfs_path: /team/runs, user: %s", standby.URL,
			port.Addr, hdfsUser),
		func() {
			listener, err := net.Listen("tcp", port.Addr)
			require.NoError(t, err)
			go func() { _ = active.Serve(listener) }()
		},
		func() bool { return true },
	}
}
