package remote

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
	pb "github.com/muster/muster/proto/muster/v1"
)

// isolated reports whether this is the run of the test that has no route out, and
// no environment but the settings. If not, it has made that run.
func isolated(t *testing.T, settings ...string) bool {
	const mark = "MUSTER_TEST_ISOLATED"
	if os.Getenv(mark) != "" {
		return true
	}
	needs.Namespaces(t)
	network, err := testbed.NewNetwork(t.TempDir(), "agent")
	require.NoError(t, err)
	defer network.Close()
	cmd := network.Hosts[0].Command(os.Args[0], "-test.v", "-test.timeout=2m", "-test.run=^"+t.Name()+"$")
	cmd.Env = append([]string{mark + "=1", "PATH=" + os.Getenv("PATH"), "HOME=" + t.TempDir()}, settings...)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS: "+t.Name())
	return false
}

func TestTheEnvironmentsCredentialsGoOnlyWhereTheyAreTrustedToGo(t *testing.T) {
	if !isolated(t, "AWS_ACCESS_KEY_ID=AGENTKEY", "AWS_SECRET_ACCESS_KEY=agentsecret", "AWS_SESSION_TOKEN=AGENTTOKEN",
		"AWS_EC2_METADATA_DISABLED=true", "AZURE_STORAGE_KEY=YWdlbnQ=", "AZURE_STORAGE_SAS_TOKEN=sig=AGENTSAS") {
		return
	}
	var mu sync.Mutex
	var heard strings.Builder
	mock := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		fmt.Fprintln(&heard, r.URL, r.Header)
		w.WriteHeader(http.StatusForbidden)
	}))
	defer mock.Close()

	s3 := &pb.CheckpointStorage{Type: "s3", Bucket: "runs", EndpointUrl: mock.URL}
	azure := &pb.CheckpointStorage{Type: "azure", Container: "runs", AccountUrl: mock.URL + "/lab"}
	hdfs := &pb.CheckpointStorage{Type: "hdfs", HdfsUrl: mock.URL, HdfsPath: "/runs"}
	for name, c := range map[string]struct {
		config  storage.Config
		trusted string
		// sent is empty if there must be no request.
		sent string
	}{
		"s3":                 {storage.Config{Block: s3}, "", ""},
		"s3, another listed": {storage.Config{Block: s3}, mock.URL + "0," + mock.URL + "/below,", ""},
		"s3, listed":         {storage.Config{Block: s3}, "http://127.0.0.1:1, " + mock.URL + "/", "AGENTTOKEN"},
		"s3, the user's own": {storage.Config{Block: s3, Trusted: true}, "", "AGENTTOKEN"},
		"s3 with a key":      {storage.Config{Block: s3, Secrets: map[string]string{pb.SecretAccessKey: "JOBKEY", pb.SecretSecretKey: "jobsecret"}}, "", "JOBKEY"},
		"azure":              {storage.Config{Block: azure}, "", ""},
		"azure, host listed": {storage.Config{Block: azure}, mock.URL, ""},
		"azure, listed":      {storage.Config{Block: azure}, mock.URL + "/lab", "SharedKey lab:"},
		"azure with a token": {storage.Config{Block: azure, Secrets: map[string]string{pb.SecretCredential: "sig=JOBSAS"}}, "", "JOBSAS"},
		"hdfs":               {storage.Config{Block: hdfs}, "", "/webhdfs/"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("MUSTER_TRUSTED_STORAGE_URLS", c.trusted)
			store, err := storage.OpenWith(t.Context(), c.config, Open)
			if err == nil {
				require.Error(t, store.Put(t.Context(), "probe", 1, strings.NewReader("x")), "the mock refuses")
				require.NoError(t, store.Close())
			}
			mu.Lock()
			defer mu.Unlock()
			defer heard.Reset()
			if c.sent == "" {
				assert.ErrorContains(t, err, "MUSTER_TRUSTED_STORAGE_URLS")
				assert.Empty(t, heard.String())
				return
			}
			assert.Contains(t, heard.String(), c.sent)
			if c.trusted == "" && !c.config.Trusted {
				assert.NotRegexp(t, "AGENT|SharedKey", heard.String())
			}
		})
	}
}
