// Package web is the dashboard: static pages at /ui/, and the JSON that they poll. It only reads, and every read uses
// the caller's own credentials.
package web

import (
	"context"
	"embed"
	"encoding/json"
	"io/fs"
	"net/http"
	"net/url"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	answerTimeout = 10 * time.Second
	// maxConcurrentViews keeps many browsers from exhausting a member's CPU and memory.
	maxConcurrentViews = 4
	// maxAnswerBytes is a backstop for each view's own limits.
	maxAnswerBytes = 16 << 20

	// contentSecurityPolicy lets a page load only its own files, and stops the browser from parsing strings as markup.
	contentSecurityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; " +
		"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; " +
		"require-trusted-types-for 'script'; trusted-types 'none'"
)

//go:embed static
var static embed.FS

type dashboard struct {
	store     backend.Files
	trouble   func() string
	viewSlots *semaphore.Weighted
}

// A view gathers what one page shows.
type view func(ctx context.Context, c *caller, query url.Values) (any, error)

// answer is the body of every reply below /ui/api/.
type answer struct {
	// User is empty while access control is off.
	User string `json:"user,omitempty"`
	// Stale says why Data may be behind the cluster.
	Stale string `json:"stale,omitempty"`
	Data  any    `json:"data,omitempty"`
	Error string `json:"error,omitempty"`
}

// Register serves the dashboard. trouble returns why the member cannot serve, or "" if it can.
func Register(port *clientport.Port, store backend.Files, trouble func() string) {
	d := &dashboard{store, trouble, semaphore.NewWeighted(maxConcurrentViews)}
	files, _ := fs.Sub(static, "static") // the name is valid
	port.HTTP.Handle("GET /ui/", withSecurityHeaders(http.StripPrefix("/ui", http.FileServerFS(files))))
	port.HTTP.Handle("GET /ui/api/cluster", d.serve(clusterView))
	port.HTTP.Handle("GET /ui/api/runs", d.serve(runsView))
	port.HTTP.Handle("GET /ui/api/run", d.serve(runView))
	port.HTTP.Handle("GET /ui/api/trials", d.serve(trialsView))
	port.HTTP.Handle("GET /ui/api/trial", d.serve(trialView))
	port.HTTP.Handle("GET /ui/api/gpus", d.serve(gpusView))
	port.HTTP.Handle("GET /ui/api/job", d.serve(jobView))
	port.HTTP.Handle("GET /ui/api/keys", d.serve(keysView))
	port.HTTP.Handle("GET /ui/api/key", d.serve(keyView))
}

func withSecurityHeaders(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", contentSecurityPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "no-referrer")
		w.Header().Set("Cache-Control", "no-store")
		next.ServeHTTP(w, r)
	})
}

func (d *dashboard) serve(show view) http.Handler {
	return withSecurityHeaders(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), answerTimeout)
		defer cancel()
		// The token is sent in a header, because browsers would also send a cookie to a job's services on other ports.
		if token := r.Header.Get("Authorization"); token != "" {
			ctx = metadata.NewIncomingContext(ctx, metadata.Pairs(auth.Header, token))
		}
		body, err := d.gather(ctx, show, r.URL.Query())
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(statusOf(err))
		_, _ = w.Write(body) // it fails only if the caller has gone
	}))
}

func (d *dashboard) gather(ctx context.Context, show view, query url.Values) (body []byte, err error) {
	var a answer
	defer func() {
		if err != nil {
			body, _ = json.Marshal(answer{User: a.User, Stale: a.Stale, Error: err.Error()}) // cannot fail
		}
	}()
	c, err := identify(ctx, d.store, d.trouble)
	if err != nil {
		return nil, err
	}
	a.User, a.Stale = c.user, c.stale
	if d.viewSlots.Acquire(ctx, 1) != nil {
		return nil, pb.Errorf(pb.Code_CODE_BUSY, "the member is busy with other dashboards")
	}
	defer d.viewSlots.Release(1)
	if a.Data, err = show(ctx, c, query); err != nil {
		return nil, err
	}
	if body, err = json.Marshal(a); len(body) > maxAnswerBytes {
		return nil, pb.Errorf(pb.Code_CODE_TOO_LARGE, "this page would be over %d MiB; use the command line",
			maxAnswerBytes>>20)
	}
	return body, err
}

func statusOf(err error) int {
	switch pb.AsError(err).GetCode() {
	case pb.Code_CODE_UNAUTHENTICATED:
		return http.StatusUnauthorized
	case pb.Code_CODE_PERMISSION_DENIED:
		return http.StatusForbidden
	case pb.Code_CODE_NOT_FOUND, pb.Code_CODE_KEY_NOT_FOUND:
		return http.StatusNotFound
	case pb.Code_CODE_INVALID, pb.Code_CODE_TOO_LARGE:
		return http.StatusBadRequest
	}
	if err != nil {
		return http.StatusServiceUnavailable
	}
	return http.StatusOK
}
