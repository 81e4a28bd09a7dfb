package remote

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/storage"
	pb "github.com/muster/muster/proto/muster/v1"
)

// openMock opens a storage whose server is the handler.
func openMock(t *testing.T, kind string, handler http.HandlerFunc) storage.Store {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		handler(w, r)
	}))
	t.Cleanup(server.Close)
	t.Setenv("STORAGE_EMULATOR_HOST", server.URL)
	store, err := Open(t.Context(), storage.Config{
		Block: &pb.CheckpointStorage{
			Type: kind, Bucket: "runs", Container: "runs",
			EndpointUrl: server.URL, AccountUrl: server.URL + "/lab", HdfsUrl: server.URL,
		},
		Secrets: map[string]string{pb.SecretAccessKey: "key", pb.SecretSecretKey: "secret", pb.SecretCredential: "sig=x"},
	})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

func acceptS3(w http.ResponseWriter, r *http.Request) {
	switch w.Header().Set("ETag", `"x"`); {
	case r.URL.Query().Has("uploads"):
		fmt.Fprint(w, "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>")
	case r.Method == http.MethodPost:
		fmt.Fprint(w, "<CompleteMultipartUploadResult></CompleteMultipartUploadResult>")
	}
}

func TestS3IsFollowedToTheBucketsRegion(t *testing.T) {
	if !isolated(t, "AWS_EC2_METADATA_DISABLED=true") {
		return
	}
	for status, code := range map[int]string{301: "PermanentRedirect", 400: "AuthorizationHeaderMalformed"} {
		var redirected atomic.Int32
		store := openMock(t, "s3", func(w http.ResponseWriter, r *http.Request) {
			if strings.Contains(r.Header.Get("Authorization"), "/eu-west-1/s3/") {
				acceptS3(w, r)
				return
			}
			redirected.Add(1)
			w.Header().Set("X-Amz-Bucket-Region", "eu-west-1")
			w.WriteHeader(status)
			fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
		})
		for _, size := range []int64{1, 3 * minPartBytes} {
			require.NoError(t, store.Put(t.Context(), "a", size, bytes.NewReader(make([]byte, size))), code)
		}
		assert.EqualValues(t, 1, redirected.Load(), "the region is remembered")
	}
}

func TestABusyServerIsWaitedFor(t *testing.T) {
	if !isolated(t, "AWS_EC2_METADATA_DISABLED=true") {
		return
	}
	for kind, c := range map[string]struct {
		size int64
		// The server answers status and body three times to the request that has at in its URL.
		at, body string
		status   int
		accept   http.HandlerFunc
	}{
		"s3":  {3 * minPartBytes, "partNumber=3", "<Error><Code>SlowDown</Code></Error>", 503, acceptS3},
		"gcs": {1, "upload", "{}", 429, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "{}") }},
		"azure": {1, "runs", "<Error><Code>ServerBusy</Code></Error>", 503, func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusCreated)
		}},
		"hdfs": {1, "RENAME", `{"RemoteException": {"exception": "RetriableException"}}`, 403, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/data" {
				w.WriteHeader(http.StatusCreated)
			} else if r.URL.Query().Get("op") == "CREATE" {
				http.Redirect(w, r, "/data", http.StatusTemporaryRedirect)
			}
		}},
	} {
		t.Run(kind, func(t *testing.T) {
			var asked atomic.Int32
			store := openMock(t, kind, func(w http.ResponseWriter, r *http.Request) {
				if !strings.Contains(r.RequestURI, c.at) || asked.Add(1) > 3 {
					c.accept(w, r)
					return
				}
				w.WriteHeader(c.status)
				fmt.Fprint(w, c.body)
			})
			require.NoError(t, store.Put(t.Context(), "a", c.size, bytes.NewReader(make([]byte, c.size))))
			assert.EqualValues(t, 4, asked.Load())
		})
	}
}
