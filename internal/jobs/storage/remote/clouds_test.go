package remote

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/testkit/bubble"
	pb "github.com/muster/muster/proto/muster/v1"
)

// uploadsMock is an S3 that calls abandon on meeting the request named at, and notes what it answers.
type uploadsMock struct {
	at      string
	abandon func()

	mu       sync.Mutex
	answered []string
}

func (m *uploadsMock) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	request := map[string]string{http.MethodPost: "create", http.MethodPut: "part", http.MethodDelete: "abort"}[r.Method]
	if request == m.at {
		m.abandon()
	}
	if _, err := io.Copy(io.Discard, r.Body); err != nil {
		request = "cut off"
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.answered = append(m.answered, request)
	if request == "create" {
		fmt.Fprint(w, "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>")
	}
}

func TestAnAbandonedS3UploadIsAbortedAfterItsRequestsInFlight(t *testing.T) {
	if !isolated(t, "AWS_EC2_METADATA_DISABLED=true") {
		return
	}
	file := make([]byte, 4*minPartBytes)
	for _, at := range []string{"create", "part"} {
		t.Run(at, func(t *testing.T) {
			ctx, abandon := context.WithCancel(t.Context())
			defer abandon()
			mock := &uploadsMock{at: at, abandon: abandon}
			server := httptest.NewServer(mock)
			defer server.Close()
			store, err := Open(t.Context(), storage.Config{
				Block:   &pb.CheckpointStorage{Type: "s3", Bucket: "runs", EndpointUrl: server.URL},
				Secrets: map[string]string{pb.SecretAccessKey: "key", pb.SecretSecretKey: "secret"},
			})
			require.NoError(t, err)
			defer store.Close()

			require.Error(t, store.Put(ctx, "large", int64(len(file)), bytes.NewReader(file)))
			server.Close()
			assert.Regexp(t, `^\[create( part){0,2} abort\]$`, fmt.Sprint(mock.answered))
		})
	}
}

func TestARequestInFlightOutlastsItsUploadOnlyBriefly(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		upload, abandon := context.WithCancel(t.Context())
		request, done := inFlightContext(upload)
		defer done()
		time.Sleep(time.Hour)
		require.NoError(t, request.Err())

		abandon()
		abandoned := time.Now()
		<-request.Done()
		assert.Equal(t, inFlightTime, time.Since(abandoned))
		late, done := inFlightContext(upload)
		defer done()
		assert.Error(t, late.Err())
	})
}
