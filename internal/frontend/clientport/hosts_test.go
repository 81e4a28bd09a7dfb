package clientport

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/bubble"
)

func TestPrivateNamesAndHealthChecksPassTheHostCheck(t *testing.T) {
	guard := Hosts{}.guard(http.NotFoundHandler(), "gpu1", func(context.Context, string) (string, error) { return "GPU1.corp.test.", nil })
	for target, passes := range map[string]bool{
		"gpu1.corp.test:2379/": true, "gpu1.page.test/": false, "muster.team.svc:2379/": true, "muster.team.svc.cluster.local./": true,
		"a.localhost/": true, "host.docker.internal/": true, "a.svc.page.test/": false, "page.notsvc/": false, "page.test/metrics": false,
		"page.test/health": true, "page.test/livez": true, "page.test/readyz": true, "page.test/health/../v3/kv/put": false,
	} {
		answer := httptest.NewRecorder()
		guard.ServeHTTP(answer, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+target, nil))
		assert.Equal(t, passes, answer.Code != http.StatusMisdirectedRequest, target)
	}
}

func TestRememberAsksSeldomAndNeverForLong(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		asked, away := 0, true
		remembered := Remember(func(ctx context.Context) (bool, error) {
			if asked++; away {
				<-ctx.Done()
			}
			return !away, ctx.Err()
		})
		for range 100 {
			_, err := remembered()
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
		assert.Equal(t, 1, asked)
		for _, away = range []bool{false, true} { // an outage does not change the answer
			time.Sleep(answerTTL)
			yes, err := remembered()
			require.NoError(t, err)
			assert.True(t, yes)
		}
		assert.Equal(t, 3, asked)
	})
}
